"""One rank of any algorithm. Launchers invoke this one."""

from typing import Any

from lambdaml.worker.entry import handle


def handler(event: object, context: object) -> dict[str, Any]:
    return handle(event, context)
