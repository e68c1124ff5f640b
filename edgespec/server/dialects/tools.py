"""The tools that a request offers the model, which its history may add to or take from."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from edgespec import limits
from edgespec.chat.content import nested, text_in
from edgespec.chat.tools.definitions import definitions
from edgespec.errors import InputError
from edgespec.notices import notice_once
from edgespec.server.dialects.writing import Callee, Json
from edgespec.server.failures import invalid

_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_WRAPPERS = ("function", "custom")  # in which Chat Completions keeps a tool's fields
_FAULTY = "A request's history brings in a tool that cannot be read, which is left out."
_MODES = ("auto", "none", "required")
_PLAIN_TYPE = re.compile("[a-z0-9_]{1,48}")  # which is safe to log


@dataclass(frozen=True)
class _Tool:
    function: Json
    callee: Callee


class Toolbox:
    """Tools by the names under which the model knows them."""

    def __init__(self, listed: list[Any]) -> None:
        self._known: dict[str, _Tool] = {}
        self._offered: dict[str, None] = {}  # in the order in which they were first offered
        self._has_hosted_search = False
        self._deferred: list[str] = []
        for index, given in enumerate(listed):
            try:
                names = self._define(given)
            except InputError as error:
                raise invalid(f"tools[{index}]", str(error)) from None
            self._deferred += [name for name, is_deferred in names.items() if is_deferred]
            self._offered |= dict.fromkeys(name for name, is_deferred in names.items() if not is_deferred)
        if self._has_hosted_search:  # nothing here can run that search, so the model could never find them
            self._offer(self._deferred)

    @property
    def callees(self) -> dict[str, Callee]:
        """How the client knows each tool."""
        return {name: tool.callee for name, tool in self._known.items()}

    def add(self, given: object, namespace: str = "") -> list[str]:
        """Offer what the history defines, and return the names. A faulty definition there is left out."""
        if isinstance(given, dict) and given.get("type") == "namespace" and isinstance(given.get("tools"), list):
            return [name for member in given["tools"] for name in self.add(member, text_in(given, "name"))]
        try:
            return self._offer(self._define(given, namespace, replaces=True))
        except InputError:
            notice_once(_FAULTY)
            return []

    def offer(self, reference: object) -> None:
        """Offer a deferred or withdrawn tool, or a namespace of them, that something refers to."""
        self._offer(self._named_by(reference))

    def offer_if_deferred(self, reference: object) -> None:
        """Offer a deferred tool that the model has found or called. One that was withdrawn stays so."""
        self._offer(name for name in self._named_by(reference) if name in self._deferred)

    def withdraw(self, reference: object) -> None:
        """Stop offering a tool, or a namespace of them."""
        for name in self._named_by(reference):
            self._offered.pop(name, None)

    def withdraw_all(self) -> None:
        """Offer nothing, until something is added or referred to."""
        self._offered.clear()

    def request_fields(self, choice: Any, parallel: bool | None) -> Json:
        """`tools`, `tool_choice` and `parallel_tool_calls`, from any dialect's choice."""
        names = list(self._offered)
        match choice:
            case {"allowed_tools": {"tools": list(allowed)} as given} | ({"tools": list(allowed)} as given):
                named = {name for reference in allowed for name in self._named_by(reference)}
                names, choice = [name for name in self._known if name in named], given.get("mode", "auto")
            case {"type": "any"} | "any":
                choice = "required"
            case {"type": mode} if mode in _MODES:
                choice = mode
            case dict() if len(chosen := self._named_by(choice)) == 1:
                names, choice = list(dict.fromkeys(names + chosen)), {"name": chosen[0]}
            case dict():
                raise invalid("tool_choice", "it names no tool that the model can call. Choose a function of tools.")
        if names:
            tools = [{"type": "function", "function": self._known[name].function} for name in names]
            return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
        if choice not in (None, "auto", "none"):
            raise invalid("tool_choice", "it asks for a call, but there is no tool to call.")
        return {}

    def _offer(self, names: Iterable[str]) -> list[str]:
        """Offer those that a model can be given, and return them. A refusal of the others would come at every turn."""
        offered = []
        for name in names:
            if name not in self._offered and len(self._offered) >= limits.TOOLS:
                notice_once(f"A request brings in more than {limits.TOOLS} tools, so the later ones are left out.")
            elif _is_faulty(self._known[name]):
                notice_once(_FAULTY)
                self._offered.pop(name, None)
            else:
                self._offered[name] = None
                offered.append(name)
        return offered

    def _define(self, given: object, namespace: str = "", *, replaces: bool = False) -> dict[str, bool]:
        """The names that a tool or a namespace defines, and whether each is deferred."""
        if not isinstance(given, dict):
            raise InputError("A tool must be an object with a name, a description and parameters.")
        kind, is_deferred = text_in(given, "type") or "function", given.get("defer_loading") is True
        if kind == "namespace" and isinstance(given.get("tools"), list):
            members = [self._define(member, text_in(given, "name")) for member in given["tools"]]
            return {name: is_deferred or deferred for names in members for name, deferred in names.items()}
        if (tool := _tool(given, kind, namespace)) is None:
            self._has_hosted_search |= kind.startswith("tool_search")
            shown = kind if _PLAIN_TYPE.fullmatch(kind) else "of an unknown type"
            notice_once(f"A client offered the tool {shown}, which only its makers' models can use, so it is left out.")
            return {}
        name = tool.function["name"]
        if not replaces and name in self._known:
            notice_once("A request defines two tools of one name, so the model is offered the later one.")
        self._known[name] = tool
        return {name: is_deferred}

    def _named_by(self, reference: object) -> list[str]:
        if not isinstance(reference, dict):
            return []
        name = text_in(nested(reference, *_WRAPPERS), "name", "tool_name") or text_in(reference, "type")
        if (flat := flat_name(text_in(reference, "namespace"), name)) in self._known:
            return [flat]
        callees = self.callees.items()
        return [flat for flat, callee in callees if name and name in (callee.namespace, callee.name)]


def flat_name(namespace: str, name: str) -> str:
    """Open models know no namespaces."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace and name else name


def _tool(given: Json, kind: str, namespace: str) -> _Tool | None:
    """None for a tool that runs on its makers' servers, or whose schema is built into their models."""
    fields = nested(given, *_WRAPPERS)
    name, description = text_in(fields, "name"), fields.get("description")
    schema = next((fields[key] for key in _SCHEMA_KEYS if fields.get(key) is not None), None)
    if kind == "tool_search" and given.get("execution") == "client":
        name = kind
    elif kind == "custom" and schema is None:  # takes free text, which open models can give only as an argument
        schema, description = _ONE_STRING, text_in(fields, "description") + _grammar_of(fields.get("format"))
    elif kind in ("function", "custom"):  # the second is Anthropic's word for the first
        kind = "function"
    else:
        return None
    if not name:
        raise InputError("A tool must have a name.")
    function = {"name": flat_name(namespace, name), "description": description, "parameters": schema}
    return _Tool(function, Callee(name, namespace, kind))


def _is_faulty(tool: _Tool) -> bool:
    try:
        definitions([tool.function])
    except InputError:
        return True
    return False


def _grammar_of(format_: object) -> str:
    match format_:
        case {"definition": str(grammar)} | {"grammar": {"definition": str(grammar)}}:
            return f"\nThe input follows this grammar:\n{grammar}"
    return ""
