"""Train models on AWS Lambda, with no cluster.

The names in ``__all__`` are the public interface. Every submodule is private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from lambdaml._version import __version__ as __version__
from lambdaml.errors import InputError, JobError, LambdaMLError, StoreError, SyncError

if _TYPE_CHECKING:
    from lambdaml.client.train import train
    from lambdaml.jobs.result import Result
    from lambdaml.models.model import Model, load
    from lambdaml.sync.group import Group
    from lambdaml.sync.meeting import connect
    from lambdaml.sync.parameters import ParameterClient

__all__ = [
    "Group",
    "InputError",
    "JobError",
    "LambdaMLError",
    "Model",
    "ParameterClient",
    "Result",
    "StoreError",
    "SyncError",
    "connect",
    "load",
    "train",
]

# Loaded on first use, so that the command line starts its workers without waiting for NumPy.
_HOMES = {
    "Group": "lambdaml.sync.group",
    "Model": "lambdaml.models.model",
    "ParameterClient": "lambdaml.sync.parameters",
    "Result": "lambdaml.jobs.result",
    "connect": "lambdaml.sync.meeting",
    "load": "lambdaml.models.model",
    "train": "lambdaml.client.train",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'lambdaml' has no attribute {name!r}")
    return getattr(_import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
