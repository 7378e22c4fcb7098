"""One rank of gradient averaging."""

from typing import Any

from lambdaml.worker.entry import handle


def handler(event: object, context: object) -> dict[str, Any]:
    return handle(event, context, "grad-avg")
