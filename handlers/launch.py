"""One event starts a whole job."""

from typing import Any

from lambdaml.client.launch import launch


def handler(event: object, context: object) -> dict[str, Any]:
    return launch(event, context)
