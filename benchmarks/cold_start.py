"""From starting Python on the unpacked zip to the end of a job's first round, beside importing torch."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path

import boto3

from benchmarks import services
from benchmarks.common import timed, write_dense_libsvm
from benchmarks.page import Comparison, medians, publish_comparisons, stopwatch
from tests.support.local_lambda import THIS_RUNTIME

HANDLER = """
import json, os, sys
from handlers.worker import handler
from lambdaml.sync.mailbox import Mailbox
Mailbox.finish = lambda self: os._exit(0)
handler(json.loads(sys.argv[1]), None)
sys.exit("no round was reached")
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, services.s3(delayed=False) as url:
        timed("-m", "lambdaml", "package", *THIS_RUNTIME, "--out", f"{folder}/code.zip")
        shutil.unpack_archive(f"{folder}/code.zip", f"{folder}/task")
        rows = write_dense_libsvm(Path(folder, "rows"), 200).read_bytes()
        boto3.Session().client("s3").put_object(Bucket="bench", Key="rows", Body=rows)
        environment, names = (
            os.environ | {"AWS_LAMBDA_FUNCTION_MEMORY_SIZE": "1769", "PYTHONPATH": f"{folder}/task"},
            count(),
        )

        def start() -> None:
            event = {"data": f"{url}/rows", "store": url, "name": f"j{next(names)}", "workers": 1, "rank": 0}
            subprocess.run([sys.executable, "-SPB", "-c", HANDLER, json.dumps(event)], env=environment, check=True)

        ours, theirs = medians(9, stopwatch(start), lambda: timed("-c", "import torch, os; os._exit(0)")[0])
    publish_comparisons("cold_start", [Comparison("cold start to the first round", ours, "`import torch`", theirs, 2)])


if __name__ == "__main__":
    main()
