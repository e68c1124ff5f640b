"""`edgespec cache`."""

from typing import Annotated

import typer

from edgespec.cli import terminal
from edgespec.cli.options import Json
from edgespec.errors import InputError


def cache(
    action: Annotated[str | None, typer.Argument(metavar="[clear]", help="Empty it. Default: show its size.")] = None,
    as_json: Json = False,
) -> None:
    """Show the size of the prompts that servers keep on disk, or delete them."""
    from edgespec.session.saving.prefix_folder import empty, file_sizes, prefix_folder

    if action not in (None, "clear") or (action and as_json):
        raise InputError("Write `edgespec cache [--json]` or `edgespec cache clear`.")
    folder = prefix_folder()
    if action:
        return terminal.say(f"Emptied the cache on disk, which frees {terminal.size(empty(folder))}.")
    sizes = file_sizes(folder).values()
    if as_json:
        return terminal.write_json({"folder": str(folder), "size_bytes": sum(sizes), "files": len(sizes)})
    rows = [("size", terminal.size(sum(sizes))), ("files", f"{len(sizes):,}"), ("folder", str(folder))]
    return terminal.write(terminal.table(rows))
