"""The launcher for a site."""

from lambdaml.jobs.documents import Site
from lambdaml.jobs.launcher import Launcher
from lambdaml.jobs.processes import ProcessLauncher


def launcher_for(site: Site, password: str | None = None) -> Launcher:
    if site.function is None:
        return ProcessLauncher(password)
    from lambdaml.jobs.invoker import LambdaLauncher  # imports boto3

    return LambdaLauncher(site.function)
