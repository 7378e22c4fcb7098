"""Settings with which an algorithm would diverge or mean nothing. They are refused before any worker starts."""

from collections.abc import Mapping
from typing import Any

from lambdaml.algorithms import ALGORITHMS, DEFAULT_TOPOLOGY
from lambdaml.errors import InputError
from lambdaml.sync.topologies import topology_of


def check_settings(name: str, options: Mapping[str, Any], workers: int) -> None:
    alpha, steps = options.get("alpha"), options.get("local_steps")
    if name == "overlap" and alpha == 1:
        raise InputError("With --alpha 1, overlap would throw the local steps away. Use less, such as 0.6.")
    if name == "easgd" and alpha and alpha >= 2 / (workers + 1):
        raise InputError(
            f"easgd on {workers} workers diverges from --alpha {2 / (workers + 1):.4g} on. Use less, or leave it out."
        )
    if isinstance(steps, tuple):
        if "participation" not in ALGORITHMS[name].options:
            raise InputError(f"In {name}, all workers take as many --local-steps. Give one number, or use fednova.")
        if len(steps) != workers:
            raise InputError(f"--local-steps lists {len(steps)} numbers for {workers} workers. Give one for each.")
    if name in ALGORITHMS and "topology" in ALGORITHMS[name].options:
        graph = topology_of(options.get("topology") or DEFAULT_TOPOLOGY, workers)
        if name != "push-diging":
            graph.check_averages()
        if name in ("exact-diffusion", "diffusion-avrg") and not graph.is_symmetric:
            raise InputError(
                f"{name} needs a fixed, undirected graph, which the topology {graph.name} is not. "
                "Use ring or torus, or --algorithm push-diging."
            )
