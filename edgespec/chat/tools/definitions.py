"""Tools as OpenAI describes them, from what callers give."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from edgespec import limits
from edgespec.chat.documents.text_files import read_text
from edgespec.chat.messages import Tool, ToolChoice
from edgespec.errors import InputError

_NAME = re.compile(r"[\w.:/-]{1,256}")
_CHOICES = ("auto", "none", "required")
_AUTO = ToolChoice()


def definitions(tools: object) -> tuple[Tool, ...]:
    """Each may come with OpenAI's wrapper or without, and with its schema under Anthropic's or MCP's key."""
    if not isinstance(tools, list | tuple):
        raise InputError(f"tools must be a list, not {type(tools).__name__}.")
    if len(tools) > limits.TOOLS:
        raise InputError(f"There are {len(tools):,} tools, over the limit of {limits.TOOLS}.")
    named: dict[str, Tool] = {}
    for number, given in enumerate(tools, 1):
        tool = _definition(given, number)
        if named.setdefault(tool["function"]["name"], tool) is not tool:
            raise InputError(f"Two tools are called {tool['function']['name']}. Rename one.")
    return tuple(named.values())


def read_definitions(path: str | os.PathLike[str]) -> tuple[Tool, ...]:
    """A JSON file with a list of tools, one tool, or an object with `tools`."""
    try:
        value = json.loads(read_text(path).rstrip("\x1a"))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). It must hold a list of tools.") from None
    return definitions(value.get("tools", [value]) if isinstance(value, dict) else value)


def take_choice(options: dict[str, Any], tools: Sequence[Tool], default: ToolChoice = _AUTO) -> ToolChoice:
    """Take `tool_choice` and `parallel_tool_calls` out of some options. A tool is named bare, or as OpenAI does."""
    given, parallel = options.pop("tool_choice", None), options.pop("parallel_tool_calls", None)
    if not isinstance(parallel, bool | None):
        raise InputError(f"parallel_tool_calls must be true or false, not {parallel!r}.")
    parallel = default.parallel if parallel is None else parallel
    names = [tool["function"]["name"] for tool in tools]
    if given is None:
        if default.mode == "required" and not (default.name in names if default.name else names):
            raise InputError("This reply had to call a tool that is gone. Put it back, or pass tool_choice='auto'.")
        return ToolChoice(default.mode, default.name, parallel)
    if given in _CHOICES:
        if given == "required" and not tools:
            raise InputError("tool_choice requires a call, but there are no tools. Give some.")
        return ToolChoice(given, parallel=parallel)
    function = given.get("function", given) if isinstance(given, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else given
    if name not in names:
        raise InputError(f"tool_choice must be {', '.join(_CHOICES)} or the name of one of the tools, not {name!r}.")
    return ToolChoice("required", str(name), parallel)


def _definition(given: object, number: int) -> Tool:
    if isinstance(given, Mapping) and given.get("type", "function") != "function":
        raise InputError(f"Tool {number} is of type {given['type']!r}, and only functions can be called.")
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping):
        raise InputError(f"Tool {number} must be an object with a name, a description and parameters.")
    name, description = function.get("name"), function.get("description") or ""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InputError(f"The name of tool {number} must be letters, digits, _ and -, not {name!r}.")
    schema = function.get("parameters") or function.get("input_schema") or function.get("inputSchema") or {}
    if not (isinstance(description, str) and isinstance(schema, Mapping)):
        raise InputError(f"The description of {name} must be text, and its parameters a JSON Schema.")
    try:
        written = json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The parameters of {name} are not JSON: {error}.") from None
    if len(written) > limits.SCHEMA_BYTES:
        raise InputError(f"The parameters of {name} are over the limit of {limits.SCHEMA_BYTES >> 20} MiB.")
    parameters = json.loads(written)
    for key, default in (("type", "object"), ("properties", {})):  # which templates take for granted
        parameters.setdefault(key, default)
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
