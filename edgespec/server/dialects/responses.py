"""OpenAI's Responses, with no stored state: `/v1/responses`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from edgespec.chat.session import Session
from edgespec.notices import notice_once
from edgespec.server.dialects import reading
from edgespec.server.dialects.reading import Body, DataUrl, Fields, Reasoning, Typed, Verbosity, text_as
from edgespec.server.dialects.responses_writer import Callee, ResponsesWriter
from edgespec.server.dialects.writing import Json
from edgespec.session.output.tool_calls import tool_call

# These run on OpenAI's servers. Codex always offers them, and fails if they are refused.
_HOSTED_TOOLS = ("web_search", "web_search_preview", "image_generation", "tool_search")
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_STATELESS = "the server stores nothing. Send the whole conversation as input, with store false."


class Part(Typed):
    NEEDS: ClassVar = {
        **dict.fromkeys(("input_text", "output_text", "text", "reasoning_text", "summary_text"), ("text",)),
        "refusal": ("refusal",),
        "input_image": ("image_url",),
    }
    text: str = ""
    refusal: str = ""
    image_url: DataUrl = ""

    def translated(self) -> Json:
        return reading.picture_part(self.image_url) if self.image_url else reading.text_part(self.text or self.refusal)


Parts = Annotated[list[Part], text_as("input_text")]


class Item(Typed):
    NEEDS: ClassVar = {
        "message": ("role", "content"),
        "reasoning": (),
        "function_call": ("call_id", "name", "arguments"),
        "function_call_output": ("call_id", "output"),
        "custom_tool_call": ("call_id", "name", "input"),
        "custom_tool_call_output": ("call_id", "output"),
    }
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: Parts = Field(default_factory=list)
    summary: Parts = Field(default_factory=list)
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str = ""
    input: str = ""
    output: Parts = Field(default_factory=list)

    def translated(self) -> Json:
        if self.type == "message":
            return reading.message(self.role, [part.translated() for part in self.content])
        if self.type == "reasoning":
            thinking = "".join(part.text for part in self.content or self.summary)
            return reading.message("assistant", [], reasoning_content=thinking)
        if self.type.endswith("_output"):
            return reading.message("tool", [part.translated() for part in self.output], tool_call_id=self.call_id)
        custom = self.type == "custom_tool_call"
        arguments = json.dumps({"input": self.input}, ensure_ascii=False) if custom else self.arguments
        call = tool_call(self.call_id, _flat_name(self.namespace, self.name), arguments)
        return reading.message("assistant", [], tool_calls=[call])


class Tool(Typed):
    NEEDS: ClassVar = {
        "function": ("name",),
        "custom": ("name",),
        "namespace": ("name", "tools"),
        **dict.fromkeys(_HOSTED_TOOLS, ()),
    }
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json = Field(default_factory=dict)
    tools: list["Tool"] = Field(default_factory=list)

    def as_function(self, name: str) -> Json:
        """A custom tool takes free text, which open models can give only as an argument."""
        if self.type == "function":
            return reading.function_tool(name, self.description, self.parameters)
        grammar = (
            f"\nThe input follows this grammar:\n{self.format['definition']}" if "definition" in self.format else ""
        )
        return reading.function_tool(name, (self.description or "") + grammar, _ONE_STRING)


class ToolChoice(Typed):
    NEEDS: ClassVar = {
        **dict.fromkeys(("auto", "none", "required"), ()),
        **dict.fromkeys(("function", "custom"), ("name",)),
        "allowed_tools": ("tools",),
    }
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = Field(default_factory=list)

    def translated(self) -> str | Json:
        if self.type == "allowed_tools":
            return self.mode
        return reading.named_choice(self.name) if self.name else self.type


class Format(Typed):
    NEEDS: ClassVar = {"text": (), "json_object": (), "json_schema": ("schema_",)}
    name: str = "answer"
    schema_: Json = Field(default_factory=dict, alias="schema")

    def translated(self) -> Json | None:
        if self.type == "json_schema":
            return {"type": self.type, "json_schema": {"name": self.name, "schema": self.schema_}}
        return None if self.type == "text" else {"type": self.type}


class Text(Fields):
    format: Format = Format(type="text")
    verbosity: Verbosity | None = None


def _text_as_item(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesBody(Body):
    REFUSED: ClassVar = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "store"), _STATELESS),
        "background": "the server stores nothing, so the answer must be waited for.",
        "context_management": "the client must shorten its own history.",
        "moderation": "the server has no moderation model.",
    }

    input: Annotated[list[Item], Field(min_length=1), BeforeValidator(_text_as_item)]
    instructions: str | None = None
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: Annotated[ToolChoice, reading.WORD_AS_TYPE] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    include: list[str] = Field(default_factory=list)
    top_logprobs: Annotated[int, Field(ge=0, le=100)] = 0
    truncation: Literal["disabled"] = "disabled"

    def translate(self, session: Session) -> list[Json]:
        for tool in self.tools:
            if tool.type in _HOSTED_TOOLS:
                notice_once(f"A client offered the tool {tool.type}, which only OpenAI can run, so it is left out.")
        system = reading.message("system", [reading.text_part(self.instructions or "")])
        messages = _joined_turns([item.translated() for item in self.input])
        tools = [tool.as_function(_flat_name(namespace, tool.name)) for namespace, tool in self._callable_tools()]
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        request = {
            "messages": reading.with_verbosity(
                [system, *messages] if system["content"] else messages, self.text.verbosity
            ),
            "response_format": self.text.format.translated(),
            "max_tokens": self.max_output_tokens,
            "logprobs": self.top_logprobs if scored else None,
            **reading.tool_fields(tools, self.tool_choice.translated(), self.parallel_tool_calls),
            **reading.effort_settings(self.reasoning.effort),
        }
        return [request]

    def writer(self) -> ResponsesWriter:
        callees = {
            _flat_name(namespace, tool.name): Callee(tool.name, namespace, custom=tool.type == "custom")
            for namespace, tool in self._callable_tools()
        }
        return ResponsesWriter(self._echo(), callees, as_summary=self.reasoning.summary not in (None, "none"))

    def _callable_tools(self) -> Iterator[tuple[str, Tool]]:
        """Each with its namespace, if it has one."""
        allowed = {tool.name for tool in self.tool_choice.tools}
        for listed in self.tools:
            namespace, members = (listed.name, listed.tools) if listed.type == "namespace" else ("", [listed])
            for tool in members:
                if tool.type in ("function", "custom") and (not allowed or allowed & {namespace, tool.name}):
                    yield namespace, tool

    def _echo(self) -> Json:
        """The parameters that a response repeats."""
        given = self.model_dump(by_alias=True, exclude_unset=True, exclude={"input"})
        absent = dict.fromkeys(("description", "parameters", "strict"))
        is_one_word = not ToolChoice.NEEDS[self.tool_choice.type]
        return {
            **{name: given.get(name) for name in ("max_tool_calls", "safety_identifier", "prompt_cache_key")},
            "metadata": given.get("metadata", {}),
            "instructions": self.instructions,
            "tools": [absent | tool for tool in given.get("tools", []) if tool["type"] not in _HOSTED_TOOLS],
            "tool_choice": self.tool_choice.type if is_one_word else given["tool_choice"],
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": {"type": "text"}} | given.get("text", {}),
            "reasoning": {"effort": self.reasoning.effort, "summary": self.reasoning.summary},
            "max_output_tokens": self.max_output_tokens,
            "top_logprobs": self.top_logprobs,
            "truncation": self.truncation,
        }


def _flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _joined_turns(messages: list[Json]) -> list[Json]:
    """Thinking, text and calls are separate items, but one message of the assistant."""
    joined: list[Json] = []
    for message in messages:
        if message == {"role": "assistant", "content": ""}:  # such as thinking that only OpenAI can read
            continue
        if joined and joined[-1]["role"] == message["role"] == "assistant":
            for name in ("content", "reasoning_content", "tool_calls"):
                if added := message.get(name):
                    joined[-1][name] = joined[-1][name] + added if joined[-1].get(name) else added
        else:
            joined.append(message)
    return joined
