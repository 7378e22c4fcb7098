import pytest


def slow_except(cases, *always):
    """The cases, of which only these run without --chaos."""
    return [case if case in always else pytest.param(case, marks=pytest.mark.slow) for case in cases]
