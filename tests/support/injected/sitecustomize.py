"""Python imports this in each process of a test that puts this folder on PYTHONPATH."""

import json
import sys

if any(word.endswith("_local_worker.py") for word in sys.orig_argv):
    import faults

    event = json.loads(sys.orig_argv[-2])
    faults.arm(event["rank"], event["generation"])
