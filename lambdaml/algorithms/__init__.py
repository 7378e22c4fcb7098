"""Update rules, one a file. This table lets options be checked without importing NumPy."""

from typing import NamedTuple


class Entry(NamedTuple):
    module: str
    cls: str
    options: tuple[str, ...]
    families: tuple[str, ...] = ("linear", "network")
    takes_l1: bool = False
    asynchronous: bool = False


_BATCHES = ("epochs", "batch_size", "lr", "lr_schedule", "lr_decay", "lr_step")
SGD_OPTIONS = (*_BATCHES, "momentum", "optimizer")
_LOCAL = (*SGD_OPTIONS, "local_steps", "compress")
_FEDERATED = (*_LOCAL, "outer_momentum", "participation")
_ASYNC = (*SGD_OPTIONS, "local_steps", "staleness")
SCHEDULES = ("constant", "step", "exponential")

ALGORITHMS = {
    "newton": Entry("newton", "Newton", ("tol",), ("linear",), takes_l1=True),
    "lbfgs": Entry("lbfgs", "Lbfgs", ("tol",), ("linear",), takes_l1=True),
    "admm": Entry("admm", "Admm", ("tol", "rho"), ("linear",), takes_l1=True),
    "lloyd": Entry("lloyd", "Lloyd", ("tol",), ("kmeans",)),
    "grad-avg": Entry("grad_avg", "GradAvg", (*SGD_OPTIONS, "compress")),
    "model-avg": Entry("model_avg", "ModelAvg", _FEDERATED),
    "fedprox": Entry("fedprox", "FedProx", (*_FEDERATED, "mu")),
    "fednova": Entry("fednova", "FedNova", (*(name for name in _FEDERATED if name != "optimizer"), "mu")),
    "overlap": Entry("overlap", "Overlap", (*_LOCAL, "alpha", "outer_momentum")),
    "cocod": Entry("cocod", "Cocod", _LOCAL),
    "easgd": Entry("easgd", "Easgd", (*_LOCAL, "alpha")),
    "diffusion": Entry("diffusion", "Diffusion", (*SGD_OPTIONS, "topology")),
    "dpsgd": Entry("dpsgd", "Dpsgd", (*SGD_OPTIONS, "topology")),
    "exact-diffusion": Entry("exact_diffusion", "ExactDiffusion", (*_BATCHES, "topology")),
    "diffusion-avrg": Entry("diffusion_avrg", "DiffusionAvrg", (*_BATCHES, "topology")),
    "gradient-tracking": Entry("gradient_tracking", "GradientTracking", (*_BATCHES, "topology")),
    "push-diging": Entry("push_diging", "PushDiging", (*_BATCHES, "topology")),
    "async": Entry("async_sgd", "AsyncSgd", _ASYNC, asynchronous=True),
    "async-easgd": Entry("async_easgd", "AsyncEasgd", (*_ASYNC, "alpha"), asynchronous=True),
}
ASYNCHRONOUS = frozenset(name for name, entry in ALGORITHMS.items() if entry.asynchronous)
# What ``auto`` means. For linear models it depends on the data.
AUTO = {"network": "grad-avg", "kmeans": "lloyd"}
DEFAULT_TOPOLOGY = "ring"
