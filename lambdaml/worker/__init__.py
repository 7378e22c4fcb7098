"""From an event to one rank of a job: the training loop, checkpoints, heartbeats and hand-over."""

import os

from lambdaml.jobs.processes import BLAS_VARIABLES

_MEGABYTES_PER_VCPU = 1769

# Lambda shows more cores than it lets a function use, and BLAS reads these once, when NumPy is imported.
if _memory := os.environ.get("AWS_LAMBDA_FUNCTION_MEMORY_SIZE"):
    for _variable in BLAS_VARIABLES:
        os.environ.setdefault(_variable, str(max(1, round(int(_memory) / _MEGABYTES_PER_VCPU))))
