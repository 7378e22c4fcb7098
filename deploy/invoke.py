#!/usr/bin/env python3
"""Invoke a deployed handler with event files, all at once, and print what each call returns."""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("function", help="such as lambdaml-grad-avg")
    parser.add_argument("events", nargs="+", type=Path, metavar="EVENT.json")
    parser.add_argument("--ranks", type=int, metavar="N", help="send each event N times, with 'rank' from 0 to N-1")
    arguments = parser.parse_args()
    try:
        events = [json.loads(path.read_bytes()) for path in arguments.events]
    except (OSError, ValueError) as error:
        parser.error(f"cannot read an event file: {error}")
    if arguments.ranks:
        events = [event | {"rank": rank} for event in events for rank in range(arguments.ranks)]
    # By default boto3 gives up on an answer after 60 s and invokes again, which would start each rank twice.
    config = Config(
        read_timeout=1860, retries={"total_max_attempts": 1}, tcp_keepalive=True, max_pool_connections=len(events)
    )

    def invoke(event: Any) -> bool:
        answer = client.invoke(FunctionName=arguments.function, Payload=json.dumps(event))
        sys.stdout.write(f"{(payload := answer['Payload'].read().decode())}\n")
        result = json.loads(payload)
        return "FunctionError" not in answer and not (isinstance(result, dict) and result.get("state") == "failed")

    try:
        client = boto3.client("lambda", config=config)
        with ThreadPoolExecutor(len(events)) as pool:
            return 0 if all(list(pool.map(invoke, events))) else 1
    except (BotoCoreError, ClientError) as error:
        parser.error(f"{error} Check the function's name, the credentials and the region.")


if __name__ == "__main__":
    sys.exit(main())
