"""Job names, which become part of keys and paths."""

import re

from lambdaml.errors import InputError

MESSAGES = "messages"


def check_job_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name):
        raise InputError(
            f"{name!r} cannot be a job's name. Use up to 100 letters, digits, dots, dashes and underscores, "
            "beginning with a letter or digit."
        )
