"""One step from a gradient, as PyTorch takes it. ``velocity`` is all that an optimiser remembers."""

import math

import numpy as np

from lambdaml.models.objective import Vector

ADAM_LR = 1e-3
_BETA2, _EPSILON = 0.999, 1e-8


def sgd(x: Vector, velocity: Vector, gradient: Vector, lr: float, momentum: float) -> tuple[Vector, Vector]:
    if momentum:
        velocity = momentum * velocity
        gradient = np.add(velocity, gradient, out=velocity)
    moved = gradient * -lr
    return np.add(x, moved, out=moved if moved.dtype == x.dtype else None), velocity


def adam(x: Vector, velocity: Vector, gradient: Vector, lr: float, beta1: float) -> tuple[Vector, Vector]:
    """It holds the means of the gradient and of its square, and then the steps so far."""
    velocity = velocity.copy()
    velocity[-1] += 1
    mean, square, steps = velocity[: x.size], velocity[x.size : -1], float(velocity[-1])
    mean += (1 - beta1) * (gradient - mean)
    square *= _BETA2
    square += (1 - _BETA2) * gradient * gradient
    root = np.sqrt(square) / math.sqrt(1 - _BETA2**steps) + _EPSILON
    return x - lr / (1 - beta1**steps) * mean / root, velocity
