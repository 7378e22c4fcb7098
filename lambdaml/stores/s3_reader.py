"""Reading messages with obstore, which takes a fraction of boto3's time on the processor.

A round is mostly reads. boto3 still finds the credentials and the endpoint, does all else, and explains any failure.
"""

import os
import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

from lambdaml.stores import aws
from lambdaml.stores.remote import CONNECT_SECONDS, READ_SECONDS

_PLAIN_KEY = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)*", re.ASCII)  # obstore would respell any other
_MOST_FAILURES = 3


class GaveUp(Exception):
    """Ask boto3."""


@lru_cache(maxsize=64)
def _open(client: Any, bucket: str, _process: int) -> Any:
    """Kept, like the client, for the sandbox's later invocations."""
    from obstore.store import S3Store

    source, endpoint = aws.session().get_credentials(), client.meta.endpoint_url

    def credentials() -> Any:
        assert source is not None
        frozen = source.get_frozen_credentials()  # which boto3 renews well before they expire
        keys = {"access_key_id": frozen.access_key, "secret_access_key": frozen.secret_key, "token": frozen.token}
        return keys | {"expires_at": datetime.now(UTC) + timedelta(minutes=9)}

    is_hosted = endpoint.endswith(".amazonaws.com") and "." not in bucket
    return S3Store(
        bucket,
        endpoint=endpoint.replace("://", f"://{bucket}.") if is_hosted else endpoint,
        virtual_hosted_style_request=is_hosted,
        region=client.meta.region_name or "us-east-1",
        credential_provider=credentials,
        retry_config={"max_retries": 0},
        client_options={
            "allow_http": endpoint.startswith("http://"),
            "connect_timeout": timedelta(seconds=CONNECT_SECONDS),
            "timeout": timedelta(seconds=READ_SECONDS),
        },
    )


class QuickReader:
    def __init__(self, client: Any, *, is_usable: bool) -> None:
        self._client = client
        # Failures in a row mean a set-up that only boto3 knows, such as a bucket in another region.
        self._failures = 0 if is_usable else _MOST_FAILURES

    def takes(self, key: str) -> bool:
        return self._failures < _MOST_FAILURES and _PLAIN_KEY.fullmatch(key) is not None

    def get(self, bucket: str, key: str) -> bytes | None:
        try:
            value = bytes(_open(self._client, bucket, os.getpid()).get(key).bytes())
        except Exception as error:
            if not (isinstance(error, FileNotFoundError) and "NoSuchKey" in str(error)):
                self._failures += 1
                raise GaveUp from None
            value = None
        self._failures = 0
        return value
