"""A call of a tool, in OpenAI's shape."""

from typing import Any

ToolCall = dict[str, Any]


def tool_call(id: str, name: str, arguments: str) -> ToolCall:
    """`arguments` is JSON text."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def call_text(call: ToolCall) -> str:
    """As it is shown and searched."""
    return f"{call['function']['name']}({call['function']['arguments']})"


def is_tool_call(value: object) -> bool:
    match value:
        case {"id": str(), "type": "function", "function": {"name": str(), "arguments": str()}}:
            return True
    return False
