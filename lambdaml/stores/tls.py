"""The ``?tls=true&ca=FILE`` of a URL."""

import ssl

from lambdaml.errors import InputError
from lambdaml.stores.address import Address


def tls_context(address: Address) -> ssl.SSLContext | None:
    address.allow_options("tls", "ca")
    if not (address.flag("tls") or "ca" in address.query):
        return None
    try:
        return ssl.create_default_context(cafile=address.query.get("ca"))
    except OSError as error:
        raise InputError(f"{address}: cannot read the ca file ({error}). Name a PEM file.") from None
