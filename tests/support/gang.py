"""Ranks as threads, and the command as a process."""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import psutil

import lambdaml


def in_threads(count, work):
    """Each call's result or exception."""
    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(work, number) for number in range(count)]
    return [future.exception() or future.result() for future in futures]


def on_ranks(workers, work, channel=None, **settings):
    """The results of ``work(group)`` on each rank."""

    def rank_main(rank):
        with lambdaml.connect(channel or folder, rank=rank, workers=workers, **{"job": "test"} | settings) as group:
            return work(group)

    with tempfile.TemporaryDirectory() as folder:
        results = in_threads(workers, rank_main)
    errors = [result for result in results if isinstance(result, BaseException)]
    for error in sorted(errors, key=lambda error: isinstance(error, lambdaml.SyncError)):
        raise error
    return results


def command(*words):
    return [sys.executable, "-m", "lambdaml", *map(str, words)]


def cli(*words, status=0, **settings):
    done = subprocess.run(command(*words), capture_output=True, text=True, timeout=170, **settings)
    assert done.returncode == status, done.stderr
    return done


def cli_json(*words, **settings):
    return json.loads(cli(*words, "--json", **settings).stdout)


def workers_of(store):
    """The live local workers of jobs in this store."""
    lines = ((process, " ".join(process.info["cmdline"] or ())) for process in psutil.process_iter(["cmdline"]))
    return [process for process, line in lines if "_local_worker.py" in line and str(store) in line]
