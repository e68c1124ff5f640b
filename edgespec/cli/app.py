"""`edgespec app`."""

from pathlib import Path
from typing import Annotated

import typer

from edgespec.cli import terminal
from edgespec.cli.options import flag


def app(
    files: Annotated[list[Path] | None, typer.Argument(metavar="FILE", help="Chats to import and open.")] = None,
    install: Annotated[
        bool, flag(None, "On a Mac, put edgespec.app in your Applications folder.", "--install")
    ] = False,
) -> None:
    """Open the desktop app."""
    import edgespec_app.main

    if install:
        terminal.write(f"{edgespec_app.main.install()}\n")
    else:
        raise typer.Exit(edgespec_app.main.run(files or []))
