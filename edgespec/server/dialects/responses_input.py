"""The items of a Responses conversation, as messages, and what they change in the request's tools and settings."""

from typing import Any

from edgespec.chat.content import OTHER_PART, UnreadableError, leave_out, text_in
from edgespec.notices import notice_once
from edgespec.server.dialects.tools import Toolbox, flat_name
from edgespec.server.dialects.writing import Json

# The fields in which an item holds what a tool gave, and those that say nothing of what it was asked.
_RESULT_FIELDS = ("output", "outputs", "results", "result", "error")
_BOOKKEEPING = ("type", "id", "call_id", "status", "execution", "caller", "agent", "container_id", "fingerprint")
_UPDATED = ("reasoning", "text", "tools")


class History:
    """Reads items in order. Each gives one message, which may be None, so that an error can name its place."""

    def __init__(self, items: list[Any], tools: Toolbox) -> None:
        self.effort: str | None = None  # the last that a `configuration_update` set
        self.format: Json | None = None
        self._tools = tools
        self.messages = [self._message(item) if isinstance(item, dict) else _said("user", item) for item in items]

    def _message(self, item: Json) -> Json | None:
        match kind := text_in(item, "type") or "message":
            case "message":
                return item
            case "agent_message":
                return _said("user", item.get("content"))
            case "reasoning":
                return _said("assistant", [_thinking(item)])
            case "current_time_reminder":
                return _said("system", f"The time is {text_in(item, 'current_time')}.")
            case "additional_tools":
                self._add_tools(item)
            case "configuration_update":
                self._update(item)
            case "tool_search_output":
                return _result(item, f"Tools that can now be called: {', '.join(self._add_tools(item)) or 'none'}.")
            case _ if kind.endswith("_output"):
                return _result(item, _output(item))
            case _ if kind.endswith("_call") or kind == "program":
                return self._call(item, kind)
            case _:
                cause = f"An item of the type {kind[:40]!r} cannot be read here."
                return _said("system", leave_out(UnreadableError(OTHER_PART, cause, "input")))
        return None

    def _call(self, item: Json, kind: str) -> Json:
        if kind == "custom_tool_call":
            arguments: object = {"input": item.get("input")}
        else:
            asked = {name: it for name, it in item.items() if name not in (*_BOOKKEEPING, *_RESULT_FIELDS)}
            arguments = item.get("arguments", None if kind == "function_call" else asked)
        is_named = kind in ("function_call", "custom_tool_call")
        name = text_in(item, "name") or ("" if is_named else kind.removesuffix("_call"))
        name, id = flat_name(text_in(item, "namespace"), name), text_in(item, "call_id", "id")
        self._tools.offer_if_deferred({"name": name})
        blocks: list[Json] = [{"type": "tool_use", "id": id, "name": name, "input": arguments}]
        if not (is_named or "call_id" in item):  # it ran on OpenAI's servers, and the item holds its result too
            blocks.append({"type": "tool_result", "tool_use_id": id, "content": _output(item)})
        return _said("assistant", blocks)

    def _add_tools(self, item: Json) -> list[str]:
        return [name for tool in _listed(item.get("tools")) for name in self._tools.add(tool)]

    def _update(self, item: Json) -> None:
        reasoning, text, tools = (it if isinstance(it := item.get(key), dict) else {} for key in _UPDATED)
        self.effort = text_in(reasoning, "effort") or self.effort
        if isinstance(text.get("format"), dict):
            self.format = text["format"]
        if tools.get("replace") is not None:
            self._tools.withdraw_all()
        for entry in (*_listed(tools.get("replace")), *_listed(tools.get("add"))):
            match entry:
                case {"reference": dict(reference)}:
                    self._tools.offer(reference)
                case {"definition": definition} | definition:
                    self._tools.add(definition)
        for reference in _listed(tools.get("remove")):
            self._tools.withdraw(reference)


def _said(role: str, content: object) -> Json:
    return {"role": role, "content": content}


def _result(item: Json, content: object) -> Json:
    return _said("tool", content) | {"tool_call_id": text_in(item, "call_id", "id")}


def _output(item: Json) -> object:
    if item["type"] == "image_generation_call":
        return {"type": "image", "data": item.get("result")}
    found = next((item[name] for name in _RESULT_FIELDS if item.get(name) is not None), None)
    if found is None and item["type"].endswith("_call"):
        notice_once("A request's history holds a call of a hosted tool without its result, so the model is told that.")
        return "[The result was not kept.]"
    return item.get("status") if found is None else found


def _thinking(item: Json) -> Json:
    parts = _listed(item.get("content")) or _listed(item.get("summary"))
    shown = "".join(text_in(part, "text") for part in parts if isinstance(part, dict))
    return {"type": "thinking", "thinking": shown, "signature": item.get("encrypted_content")}


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
