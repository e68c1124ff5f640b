"""`edgespec chat`."""

from pathlib import Path
from typing import Annotated

import typer

from edgespec.cli import terminal
from edgespec.cli.options import (
    AllowedTools,
    Files,
    Images,
    McpFile,
    ModelOptions,
    Quiet,
    SettingOptions,
    System,
    ToolsFile,
    flag,
    grouped,
)
from edgespec.errors import InputError


@grouped
def chat(
    *,
    command_line: typer.Context,
    model: ModelOptions,
    files: Files = None,
    images: Images = None,
    system: System = None,
    tools: ToolsFile = None,
    mcp: McpFile = None,
    allow_tool: AllowedTools = None,
    latest: Annotated[
        bool, flag(None, "Carry on the last chat, by default with its model.", "--continue", "-c")
    ] = False,
    saved: Annotated[int | None, flag("ID", "Carry on the saved chat that /list shows with this id.", "--open")] = None,
    resume: Annotated[Path | None, flag("FILE", "Carry on the chat in a state file.")] = None,
    no_store: Annotated[bool, flag(None, "Store nothing of this chat.", "--no-store")] = False,
    quiet: Quiet = False,
    settings: SettingOptions,
) -> None:
    """Chat in the terminal. Type /help there for its commands."""
    command_line.with_resource(model.on_first_rank())
    from edgespec.chat.library.library import Library
    from edgespec.chat.tools.definitions import read_definitions
    from edgespec.cli.attached import Attached
    from edgespec.cli.chat_loop import converse
    from edgespec.cli.chat_room import Room
    from edgespec.cli.saved import is_chat, origin_of
    from edgespec.cli.tool_servers import ToolServers
    from edgespec.session.saving.state_file import read_state

    command_line.with_resource(terminal.quietened(quiet))
    if latest + (saved is not None) + (resume is not None) > 1:
        raise InputError("Give only one of --continue, --open and --resume.")
    given, definitions = settings.given(), read_definitions(tools) if tools else None
    servers = command_line.with_resource(ToolServers(mcp, allow_tool))
    attached = Attached().adding(files, images)
    if resume:
        state = read_state(resume)
        if not is_chat(state):
            raise InputError(f"{resume} holds raw text, not a chat. Carry it on with `edgespec generate --resume`.")
        model = model.following(**origin_of(state))
    elif latest or saved is not None:
        with Library() as library:
            if found := library.latest() if saved is None else library.get(saved):
                saved, conversation = found.id, library.load(found.id)
                origin = {name: vars(conversation)[name] for name in ("bits", "adapter", "control_vectors")}
                model = model.following(conversation.model, **origin)
            else:
                terminal.remark("There is no saved chat yet, so this is a new one.")

    servers.start()
    with Room(model, servers, store=not no_store) as room:
        leave = "/quit" if model.distributed else "Ctrl-D"  # mlx.launch never closes standard input
        terminal.remark(f"{room.caption}. /help lists the commands; {leave} leaves.", dim=True)
        if resume:
            room.resume(resume)
        elif saved is not None:
            room.open(saved)
        room.chat.settings = room.chat.settings.replace(**given)
        if system is not None:
            room.chat.system = system
        if definitions is not None:
            room.chat.tools = definitions
        servers.equip(room.chat)
        room.attached = attached
        if attached:
            terminal.remark(f"Attached to your first message: {attached}", dim=True)
        converse(room)
