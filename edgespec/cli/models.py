"""`edgespec models`."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer

import edgespec
from edgespec.cli import terminal
from edgespec.cli.options import Json, flag
from edgespec.cli.terminal import size, table, write
from edgespec.errors import InputError


def models(
    action: Annotated[
        str | None, typer.Argument(metavar="[pull|rm]", help="Download models or delete them. Default: list them.")
    ] = None,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Hub ids, with any :TAG of a GGUF, or short names.")
    ] = None,
    no_drafter: Annotated[bool, flag(None, "Pull a model without its drafter.", "--no-drafter")] = False,
    yes: Annotated[bool, flag(None, "Delete without asking.", "--yes", "-y")] = False,
    as_json: Json = False,
) -> None:
    """List the presets and the models on disk, download a model, or delete one."""
    if (no_drafter and action != "pull") or (yes and action != "rm"):
        raise InputError("--no-drafter is only for `edgespec models pull`, and --yes for `edgespec models rm`.")
    if action in (None, "list", "ls") and not names:
        _list(as_json)
    elif action not in ("pull", "rm") or not names or as_json:
        raise InputError("Write `edgespec models [--json]`, `edgespec models pull NAME` or `edgespec models rm NAME`.")
    elif action == "pull":
        for name in names:
            _pull(name, drafter=not no_drafter)
    else:
        _remove(names, yes=yes)


def on_disk_table(local: list["edgespec.LocalModel"]) -> str:
    rows = [
        (
            model.name,
            model.kind + (f", in {model.source}" if model.source in ("LM Studio", "Ollama") else ""),
            size(model.size_bytes),
            *(
                (_memory(model), ", ".join(model.abilities), _short(model.drafter))
                if model.kind not in ("drafter", "partial")
                else [""] * 3
            ),
        )
        for model in local
    ]
    heading = ("ON DISK", "KIND", "SIZE", "MEMORY", "ABILITIES", "DRAFTER")
    return table([heading, *rows]) if local else "No model is on disk yet. `edgespec models pull NAME` gets one.\n"


def _list(as_json: bool) -> None:
    presets, local, recommended = edgespec.presets(), edgespec.local_models(partial=True), edgespec.recommended_preset()
    whole = [model for model in local if model.kind != "partial"]
    if as_json:
        listing = {
            "default": edgespec.default_model(),
            "recommended": recommended.model,
            "presets": [asdict(preset) | {"fit": preset.fit} for preset in presets],
            "on_disk": [_as_json(model) for model in whole],
            "partial": [{"name": model.name, "size_bytes": model.size_bytes} for model in local if model not in whole],
        }
        terminal.write_json(listing)
        return
    on_disk = {model.name for model in whole}
    rows = [
        (
            preset.model,
            "on disk" if on_disk >= {preset.model, preset.drafter or preset.model} else size(preset.download_bytes),
            _memory(preset),
            ", ".join(preset.abilities),
            _short(preset.drafter) or "ngram",
            "recommended" if preset == recommended else "Mac only" if preset.apple_only else "",
        )
        for preset in presets
    ]
    write(table([("PRESET", "DOWNLOAD", "MEMORY", "ABILITIES", "DRAFTER", ""), *rows]) + "\n")
    write(f"{on_disk_table(local)}\nDefault: {edgespec.default_model()}\n")


def _as_json(model: "edgespec.LocalModel") -> dict[str, object]:
    return asdict(model) | {"folder": str(model.folder), "file": model.file and str(model.file), "fit": model.fit}


def _pull(name: str, *, drafter: bool) -> None:
    with terminal.loading() as progress:
        name = edgespec.pull_model(name, drafter=drafter, progress=progress)
    pulled = [model for model in edgespec.local_models() if model.name == name]
    write(on_disk_table(pulled) if pulled else f"{name} is on disk, but is no model that edgespec loads.\n")


def _remove(names: list[str], *, yes: bool) -> None:
    from edgespec.models.catalogue.removing import removable

    chosen = {model.name: model for model in map(removable, names)}  # a wrong name stops it before any is deleted
    if not yes and not sys.stdin.isatty():
        raise InputError("There is no terminal to ask on. Add --yes to delete without asking.")
    for model in chosen.values():
        if yes or terminal.confirm(f"Delete {model.name} ({size(model.size_bytes)}) from the Hugging Face cache?"):
            edgespec.remove_model(model.name)
            terminal.say(f"Deleted {model.name}.")
        else:
            terminal.say(f"Kept {model.name}.")


def _memory(model: "edgespec.LocalModel | edgespec.Preset") -> str:
    return f"{size(model.memory_bytes)}, {model.fit}"


def _short(drafter: str) -> str:
    return drafter.rpartition("/")[2]
