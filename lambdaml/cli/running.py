"""``run``."""

import argparse

from lambdaml.cli.display import AddCommand
from lambdaml.cli.training import add_options, given_options, report
from lambdaml.client.script import RUN_OPTIONS, run_script


def register(add: AddCommand) -> None:
    run = add("run", "run a script of yours once for each rank, as torchrun does")
    run.usage = "%(prog)s SCRIPT.py --workers N [options] [-- ARGS]"
    run.epilog = "What follows -- goes to the script. It is kept in the job's record, so it must hold no secret."
    run.add_argument("script", metavar="SCRIPT.py", help="it travels with the modules beside it that it imports")
    run.add_argument("--include", action="append", default=[], metavar="PATH", help="more to ship; may be repeated")
    add_options(run, RUN_OPTIONS, show_defaults=False)
    run.set_defaults(run=_run, out=None)


def _run(arguments: argparse.Namespace) -> int:
    script, given = arguments.script, given_options(arguments)
    return report(
        lambda terminal: run_script(script, arguments.passed_on, arguments.include, given, terminal), arguments
    )
