"""Anthropic's Messages: `/v1/messages` and `/v1/messages/count_tokens`."""

import json
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from edgespec.chat.session import Session
from edgespec.server.dialects import reading
from edgespec.server.dialects.messages_writer import MessagesWriter
from edgespec.server.dialects.reading import Body, Effort, Fields, Typed, text_as
from edgespec.server.dialects.writing import Json
from edgespec.server.failures import unsupported
from edgespec.session.output.tool_calls import tool_call


class Source(Fields):
    """Only what the request itself holds: the server fetches no URL and opens no file."""

    type: Literal["base64", "text"]
    media_type: str
    data: str


class Block(Typed):
    NEEDS: ClassVar = {
        "text": ("text",),
        "image": ("source",),
        "document": ("source",),
        "thinking": ("thinking",),
        "redacted_thinking": (),
        "tool_use": ("id", "name", "input"),
        "tool_result": ("tool_use_id",),
        "tool_reference": ("tool_name",),
    }
    text: str = ""
    source: Source | None = None
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Annotated[list["Block"], text_as("text")] = Field(default_factory=list)
    is_error: bool = False
    tool_name: str = ""

    def parts(self) -> list[Json]:
        """What the block adds to its message's content."""
        if self.source is None:
            return [reading.text_part(self.text or self.tool_name)]
        if self.source.type == "text":
            return [reading.text_part(self.source.data)]
        if self.type == "document":
            raise unsupported("document", "send the document's text.")
        return [reading.picture_part(f"data:{self.source.media_type};base64,{self.source.data}")]


Blocks = Annotated[list[Block], text_as("text")]


def _parts(blocks: list[Block]) -> list[Json]:
    return [part for block in blocks for part in block.parts()]


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks

    def translated(self) -> list[Json]:
        """A message for each tool result, and one for all the rest."""
        results = [
            reading.message(
                "tool",
                [reading.text_part("Error:" if block.is_error else ""), *_parts(block.content)],
                tool_call_id=block.tool_use_id,
            )
            for block in self.content
            if block.type == "tool_result"
        ]
        calls = [
            tool_call(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
            for block in self.content
            if block.type == "tool_use"
        ]
        thinking = "".join(block.thinking for block in self.content)
        rest = reading.message(self.role, _parts(self.content), reasoning_content=thinking, tool_calls=calls)
        return results if results and not rest["content"] else [*results, rest]


class Tool(Fields):
    type: Literal["custom"] = "custom"  # the other types run on Anthropic's servers, or have schemas built in
    name: str
    description: str | None = None
    input_schema: Json


class ToolChoice(Typed):
    NEEDS: ClassVar = {"auto": (), "none": (), "any": (), "tool": ("name",)}
    name: str = ""
    disable_parallel_tool_use: bool = False

    def translated(self) -> str | Json:
        if self.type == "tool":
            return reading.named_choice(self.name)
        return "required" if self.type == "any" else self.type


class Thinking(Typed):
    NEEDS: ClassVar = {"enabled": ("budget_tokens",), "adaptive": (), "disabled": ()}
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str = ""


class Format(Fields):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: Format | None = None


class CountBody(Body):
    REFUSED: ClassVar = {
        "container": "the server runs no code.",
        "logprobs": "Messages has no place for them.",
        "mcp_servers": "the server never uses the network.",
    }
    DEFAULTS: ClassVar = {"think": False}

    messages: Annotated[list[Message], Field(min_length=1)]
    system: Blocks = Field(default_factory=list)
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # the older place of output_config.format
    stop_sequences: list[Annotated[str, Field(min_length=1)]] | None = None

    def translate(self, session: Session) -> list[Json]:
        system = reading.message("system", _parts(self.system))
        messages = [translated for message in self.messages for translated in message.translated()]
        tools = [reading.function_tool(tool.name, tool.description, tool.input_schema) for tool in self.tools]
        format_ = self.output_config.format or self.output_format
        request = {
            "messages": [system, *messages] if system["content"] else messages,
            "stop": self.stop_sequences,
            "schema": format_.schema_ if format_ else None,
            **reading.tool_fields(tools, self.tool_choice.translated(), not self.tool_choice.disable_parallel_tool_use),
            **self._thinking_settings(),
        }
        return [request]

    def writer(self) -> MessagesWriter:
        return MessagesWriter(shows_thinking=not (self.thinking and self.thinking.display == "omitted"))

    def _thinking_settings(self) -> Json:
        if self.thinking and self.thinking.type == "disabled":
            return {"think": False}
        asked = {"think": True, "think_budget": self.thinking.budget_tokens} if self.thinking else {}
        return reading.effort_settings(self.output_config.effort) | reading.present(asked)


class MessagesBody(CountBody):
    max_tokens: Annotated[int, Field(ge=1)]

    def translate(self, session: Session) -> list[Json]:
        return [request | {"max_tokens": self.max_tokens} for request in super().translate(session)]
