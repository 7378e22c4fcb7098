"""Where a channel's password comes from, and keeping it out of what we write."""

import json
import os
from contextlib import suppress

from lambdaml.errors import StoreError
from lambdaml.stores.address import PASSWORD_VARIABLE, Address

SECRET_VARIABLE = "LAMBDAML_CHANNEL_SECRET"

NOT_IN_EVENTS = (
    "A password never travels in an event. Put it in Secrets Manager, run `lambdaml deploy --channel-secret ARN`, "
    "and leave it out of the URL."
)

_used: set[str] = set()


def password_for(address: Address) -> str | None:
    """The URL's own, else the environment's, else that of the secret which the environment names."""
    password = address.password or os.environ.get(PASSWORD_VARIABLE)
    default = os.environ.get("LAMBDAML_CHANNEL", "")
    is_its_host = not default.startswith(("redis", "thrift")) or Address.parse(default).host == address.host
    if not password and is_its_host and (secret := os.environ.get(SECRET_VARIABLE)):
        password = _read_secret(secret)
    if password:
        _used.add(password)
    return password or None


def scrub(text: str) -> str:
    """The text without any password that this process has used."""
    for password in tuple(_used):
        text = text.replace(password, "***")
    return text


def _read_secret(secret: str) -> str:
    from lambdaml.stores import aws  # imports boto3

    with aws.explained(f"the secret {secret}"):
        text: str = aws.client("secretsmanager", attempts=4).get_secret_value(SecretId=secret).get("SecretString", "")
    with suppress(ValueError):
        if isinstance(fields := json.loads(text), dict):
            text = str(fields.get("password", ""))
    if not text:
        raise StoreError(f'The secret {secret} must hold the password, as plain text or as {{"password": ...}}.')
    return text
