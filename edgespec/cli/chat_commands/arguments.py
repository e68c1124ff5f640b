"""What is typed after a command."""

import os
import re
from pathlib import Path

from edgespec.errors import InputError


def needed(argument: str, usage: str) -> str:
    if not argument:
        raise InputError(f"That command is written {usage}.")
    return argument


def number(argument: str) -> int:
    if not re.fullmatch(r"#?\d{1,15}", argument):
        raise InputError(f"That command takes a number, not {argument!r}.")
    return int(argument.lstrip("#"))


def path(argument: str) -> Path:
    """A path as it is typed, or as a terminal spells one that is dropped on it."""
    return Path(os.path.expanduser(argument.strip("'\"").replace("\\ ", " ")))  # noqa: PTH111 (Path's raises at ~nobody)
