"""Benchmarks. Each module writes its figures into the docs; ``python -m benchmarks`` runs them all."""
