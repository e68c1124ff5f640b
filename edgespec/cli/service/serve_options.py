"""The options of `serve`, read from a command line and written again so that they hold in a service."""

import os
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import typer

from edgespec.cli.serve import serve

_MAY_BE_PATHS = ("draft", "adapter", "control_vectors", "schema")
_BUILT_IN_DRAFTERS = ("auto", "none", "ngram", "mtp")


class ServeOptions:
    """`values` holds each by the name of its parameter."""

    def __init__(self, arguments: list[str]) -> None:
        program = typer.Typer(add_completion=False, rich_markup_mode=None)
        program.command()(serve)
        self._command: Any = typer.main.get_command(program)
        given = self._command.make_context("edgespec serve", list(arguments)).params
        self.values: dict[str, Any] = {name: None if value == () else value for name, value in given.items()}

    def group(self, kind: Any) -> Any:
        """The dataclass that `serve` would be handed."""
        return kind(**{field.name: self.values[field.name] for field in fields(kind)})

    def arguments(self) -> Iterator[str]:
        """A command line that means the same in any working directory."""
        for option in self._command.params:
            value = self.values.get(option.name)
            if value is None or (option.is_flag and value == option.default):
                continue
            if option.is_flag:
                yield (option.opts if value else option.secondary_opts)[0]
                continue
            for each in value if option.multiple else [value]:
                yield f"{option.opts[0]}={_anchored(each) if option.name in _MAY_BE_PATHS else each}"


def _anchored(value: str) -> str:
    """With its path made absolute, if it names a file or a folder. A control vector's scale may follow the name."""
    names = filter(None, (value, value.rpartition(":")[0]))
    is_path = value not in _BUILT_IN_DRAFTERS and any(os.path.exists(os.path.expanduser(name)) for name in names)  # noqa: PTH110, PTH111
    return str(Path(value).expanduser().absolute()) if is_path else value
