"""Update rules, one a file. This table lets options be checked without importing NumPy."""

from typing import NamedTuple


class Entry(NamedTuple):
    module: str
    cls: str
    options: tuple[str, ...]
    takes_l1: bool
    asynchronous: bool = False


SGD_OPTIONS = ("epochs", "batch_size", "lr", "momentum", "lr_schedule", "lr_decay", "lr_step")
_ASYNC_OPTIONS = (*SGD_OPTIONS, "local_steps", "staleness")
SCHEDULES = ("constant", "step", "exponential")

ALGORITHMS = {
    "newton": Entry("newton", "Newton", ("tol",), takes_l1=True),
    "lbfgs": Entry("lbfgs", "Lbfgs", ("tol",), takes_l1=True),
    "grad-avg": Entry("grad_avg", "GradAvg", SGD_OPTIONS, takes_l1=False),
    "model-avg": Entry("model_avg", "ModelAvg", (*SGD_OPTIONS, "local_steps"), takes_l1=False),
    "admm": Entry("admm", "Admm", ("tol", "rho"), takes_l1=True),
    "async": Entry("async_sgd", "AsyncSgd", _ASYNC_OPTIONS, takes_l1=False, asynchronous=True),
    "async-easgd": Entry("async_easgd", "AsyncEasgd", (*_ASYNC_OPTIONS, "alpha"), takes_l1=False, asynchronous=True),
}
ASYNCHRONOUS = frozenset(name for name, entry in ALGORITHMS.items() if entry.asynchronous)
