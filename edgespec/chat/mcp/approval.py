"""Whether a call of a server's tool may run."""

import json
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Event
from typing import Any, Literal

from edgespec.chat.mcp.server import MCPServer

Answer = Literal["allow", "always", "deny"]


@dataclass(frozen=True, kw_only=True)
class ToolRequest:
    """A call that waits for the user's answer: "allow", "always" or "deny"."""

    server: MCPServer
    tool: str  # as the server names it
    arguments: dict[str, Any]
    repeats: bool  # whether its reply may replace another, which may have made the call already
    cancel: Event  # set when the reply is stopped, after which no answer is needed

    @property
    def label(self) -> str:
        """`server/tool`, safe to show."""
        return spelled_out(f"{self.server.name}/{self.tool}")

    @property
    def shown_arguments(self) -> str:
        """All of the arguments as JSON, with escapes for whatever is invisible, or could move or reorder text."""
        return "\n".join(map(spelled_out, json.dumps(self.arguments, ensure_ascii=False, indent=2).split("\n")))


Approve = Callable[[ToolRequest], Answer | Future[Answer]]


def is_named(server: MCPServer, tool: str, names: Collection[str]) -> bool:
    names = [names] if isinstance(names, str) else names  # or "delete" would be found in "undelete"
    is_named_alone = "/" not in tool and tool in names  # or a tool could call itself "other/*"
    return is_named_alone or f"{server.name}/{tool}" in names or f"{server.name}/*" in names


def spelled_out(line: str) -> str:
    """With a JSON escape for each character that is invisible, or could move or reorder text."""
    import regex

    unseen = r"[\p{C}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]"
    return regex.sub(unseen, lambda match: json.dumps(match[0]).strip('"').replace("\x7f", r"\u007f"), line)
