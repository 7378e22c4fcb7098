"""Optional dependencies, and how to get one that is missing."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from lambdaml.errors import InputError

_EXTRAS = {"torch": "torch", "pyarrow": "parquet"}


def check_installed(package: str, subject: str) -> None:
    if find_spec(package) is not None:
        return
    if "AWS_LAMBDA_FUNCTION_NAME" not in os.environ:
        remedy = f'Install LambdaML with the extra, as in pip install ".[{_EXTRAS[package]}]" in its clone'
    elif package == "torch":
        remedy = "It does not fit in a zip: run `lambdaml deploy --image`"
    else:
        remedy = "It does not fit in a zip: start the job with `lambdaml train`, which converts the file first"
    raise InputError(f"{subject} needs {package}, which is not installed. {remedy}.")


def require(module: str, subject: str) -> Any:
    check_installed(module.partition(".")[0], subject)
    return import_module(module)
