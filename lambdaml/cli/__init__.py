"""The ``lambdaml`` command: argument parsing and display."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from lambdaml._version import __version__
from lambdaml.cli import applying, jobs, planning, reporting, running, serving, stack, sweeping, training
from lambdaml.cli.display import BAD_INPUT, FAILED, STOPPED, print_json
from lambdaml.errors import InputError, LambdaMLError, StoreError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # What was not understood may be a URL with a password.
        words = ["<URL>" if "://" in word and "@" in word else word for word in message.split(" ")]
        raise InputError(f"{' '.join(words)}. See `{self.prog} --help`.")


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="lambdaml", description="Train models on AWS Lambda, with no cluster.")
    parser.add_argument("--version", action="version", version=f"lambdaml {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, meaning: str) -> argparse.ArgumentParser:
        # No abbreviations: a script that used one would break when an option is added.
        command = commands.add_parser(
            name, help=meaning, description=f"{meaning[0].upper()}{meaning[1:]}.", allow_abbrev=False
        )
        command.add_argument("--json", action="store_true", help="print one JSON value on standard output")
        return command

    for group in (training, planning, sweeping, running, applying, jobs, reporting, stack, serving):
        group.register(add)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    passed_on = []
    if words[:1] == ["run"] and "--" in words:
        words, passed_on = words[: words.index("--")], words[words.index("--") + 1 :]
    try:
        arguments = _build_parser().parse_args(words or ["--help"])
        arguments.passed_on = passed_on
        status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except LambdaMLError as error:
        message, status = str(error), BAD_INPUT if isinstance(error, InputError | StoreError) else FAILED
    except KeyboardInterrupt:
        message, status = "Interrupted.", STOPPED
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    print(f"lambdaml: {message}", file=sys.stderr)
    if "--json" in words:
        print_json({"state": "stopped" if status == STOPPED else "failed", "reason": message})
    return status
