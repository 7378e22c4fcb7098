"""``train``."""

import argparse
import sys
from collections.abc import Callable, Collection
from dataclasses import fields
from typing import Any

from lambdaml.cli.display import BAD_INPUT, FAILED, STOPPED, AddCommand, Terminal, print_json, print_summary
from lambdaml.client.train import Ending, run
from lambdaml.jobs.options import RULES, Options, flag
from lambdaml.jobs.rules import COLUMNS, SWITCH

# Each heading stands before the option that it names.
_HEADINGS = {"model": "the job", "test": "data", "l2": "training", "tol": "ending and recovery"}


def register(add: AddCommand) -> None:
    train = add("train", "fan out workers, show their progress and save the model")
    add_data(train)
    add_options(train, RULES.keys() - {"data"}, show_defaults=True)
    train.set_defaults(run=_train)


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=fields(Options)[0].metadata["meaning"])


def add_options(parser: argparse.ArgumentParser, names: Collection[str], *, show_defaults: bool) -> None:
    group: Any = parser
    for option in fields(Options):
        if show_defaults and option.name in _HEADINGS:
            group = parser.add_argument_group(_HEADINGS[option.name])
        if option.name not in names:
            continue
        rule, meaning = option.metadata["rule"], option.metadata["meaning"]
        if not show_defaults:
            meaning = meaning.partition(" (default")[0]
        elif option.default:
            meaning += (
                f" (default: {option.default:g})"
                if isinstance(option.default, float)
                else f" (default: {option.default})"
            )
        if rule is SWITCH:
            group.add_argument(flag(option.name), action="store_true", default=None, help=meaning)
        else:
            action = "append" if rule is COLUMNS else "store"
            group.add_argument(flag(option.name), action=action, metavar=rule.metavar, help=meaning)


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in RULES and value is not None}


def _train(arguments: argparse.Namespace) -> int:
    return report(lambda terminal: run(given_options(arguments), terminal), arguments)


def report(attend: Callable[[Terminal], Ending], arguments: argparse.Namespace) -> int:
    """Show a job's progress and then its result, and return the exit status."""
    terminal = Terminal(keeps_stdout=arguments.json)
    try:
        ending = attend(terminal)
    finally:
        terminal.clear()
    result = ending.result
    terminal.finish(result)
    if result.state == "failed":
        print(f"lambdaml: Job {result.job} failed. {result.reason}", file=sys.stderr)
    if arguments.json:
        print_json(result.to_dict())
    elif arguments.detach and result.state != "failed":
        print(result.job)
    elif result.state != "failed":
        print_summary(result, arguments.out)
    if result.state == "stopped":
        terminal.say(f"The workers have stopped. To go on: lambdaml resume {result.job} --store {result.store}")
        return STOPPED
    return 0 if result.state != "failed" else BAD_INPUT if ending.bad_input else FAILED
