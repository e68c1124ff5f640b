"""OpenAI's Responses: `/v1/responses`."""

from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from edgespec.chat.content import text_in
from edgespec.notices import notice_once
from edgespec.server.dialects import reading
from edgespec.server.dialects.reading import Body, Fields, Reasoning
from edgespec.server.dialects.responses_input import History
from edgespec.server.dialects.responses_store import ResponseStore
from edgespec.server.dialects.responses_writer import ResponsesWriter
from edgespec.server.dialects.tools import Toolbox
from edgespec.server.dialects.writing import Json
from edgespec.server.failures import Failure, invalid, unsupported

_ECHOED_TOOLS = ("function", "custom", "namespace", "tool_search")


class Text(Fields):
    format: Json = Field(default_factory=dict)
    verbosity: str | None = None


def _text_as_item(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesBody(Body):
    REFUSED: ClassVar = {
        "background": "the answer must be waited for.",
        "conversation": "send previous_response_id, or the whole conversation as input.",
        "moderation": "the server has no moderation model.",
        "prompt": "the server has no stored prompts. Send instructions.",
    }

    input: Annotated[list[Any], BeforeValidator(_text_as_item)] = Field(default_factory=list)
    previous_response_id: str | None = None
    store: bool = True
    instructions: Any = None
    tools: list[Any] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field(default_factory=list)
    top_logprobs: Annotated[int, Field(ge=0, le=100)] = 0
    truncation: str = "disabled"
    context_management: Any = None

    _store: ResponseStore
    _items: list[Any]  # the whole conversation
    _tools: Toolbox
    _history: History

    def recall(self, store: ResponseStore) -> None:
        earlier = store.conversation(self.previous_response_id) if self.previous_response_id else []
        self._store, self._items = store, [*earlier, *(_resolved(item, store) for item in self.input)]
        if not (self._items or self.instructions):
            raise invalid("input", "there is nothing to answer.")
        match self._items:
            case [*_, {"type": "compaction_trigger"}]:
                raise unsupported("compaction_trigger", "the client must shorten its own history.")
        self._tools = Toolbox(self.tools)
        self._history = History(self._items, self._tools)

    def translate(self) -> list[Json]:
        if self.truncation != "disabled" or self.context_management:
            notice_once("The server never shortens a conversation, so one that outgrows the context gets an error.")
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        request = {
            "messages": reading.conversation(self._history.messages, "input", system=self.instructions),
            "verbosity": self.text.verbosity,
            "response_format": _response_format(self._history.format or self.text.format),
            "logprobs": self.top_logprobs if scored else None,
            **self._tools.request_fields(self.tool_choice, self.parallel_tool_calls),
            **reading.effort_settings(self._history.effort or self.reasoning.effort),
            **reading.present({"think_budget": self.reasoning.max_tokens}),
        }
        return [request]

    def writer(self) -> ResponsesWriter:
        return ResponsesWriter(
            self._echo(),
            self._tools.callees,
            as_summary=self.reasoning.summary not in (None, "none"),
            signs="reasoning.encrypted_content" in self.include,
            keep=partial(self._store.keep, self._items) if self.store else None,
        )

    def _echo(self) -> Json:
        """The parameters that a response repeats."""
        given = self.model_extra or {}
        absent = dict.fromkeys(("description", "parameters", "strict"))
        return {
            **{name: given.get(name) for name in ("max_tool_calls", "safety_identifier", "prompt_cache_key")},
            "metadata": given.get("metadata", {}),
            "instructions": self.instructions,
            "tools": [absent | tool for tool in self.tools if tool.get("type") in _ECHOED_TOOLS],
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": self.text.model_dump(exclude_unset=True) | {"format": self.text.format or {"type": "text"}},
            "reasoning": {"effort": self.reasoning.effort, "summary": self.reasoning.summary},
            "max_output_tokens": self.max_tokens or None,
            "top_logprobs": self.top_logprobs,
            "truncation": "disabled",
            "previous_response_id": self.previous_response_id,
            "store": self.store,
        }


def _resolved(item: Any, store: ResponseStore) -> Any:
    """The item that a reference stands for, or else the item itself."""
    if not isinstance(item, dict):
        return item
    kind, id = item.get("type"), text_in(item, "id")
    if kind == "reasoning" and not any(item.get(name) for name in ("content", "summary", "encrypted_content")):
        return store.item(id) or item
    if kind != "item_reference" and (kind or not id or "role" in item):
        return item
    if found := store.item(id):
        return found
    remedy = "An item_reference needs a recent response that was stored. Send the item itself."
    raise Failure(404, "item_not_found", f"Item with id {id!r} not found. {remedy}", "input")


def _response_format(format_: Json) -> Json | None:
    match format_:
        case {"type": "json_schema", "schema": dict(schema)}:
            return {"type": "json_schema", "json_schema": {"schema": schema}}
        case {"type": "text" | "json_object" as kind}:
            return {"type": kind}
    if format_:
        raise invalid("text.format", "its type must be text or json_object, or json_schema with a schema.")
    return None
