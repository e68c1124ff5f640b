"""OpenAI's Chat Completions: `/v1/chat/completions`."""

from collections import Counter, defaultdict
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from edgespec.chat.session import Session
from edgespec.server.dialects import reading
from edgespec.server.dialects.choices import ChoicesBody, ChoicesWriter, finish_reason
from edgespec.server.dialects.reading import DataUrl, Effort, Fields, Reasoning, Typed, Verbosity, text_as
from edgespec.server.dialects.writing import Frames, Json, Spelling, shown_logprobs
from edgespec.server.failures import invalid, unsupported
from edgespec.session.output.tool_calls import tool_call
from edgespec.session.results import Chunk


class ImageUrl(Fields):
    url: DataUrl = ""


def _text_as_url(given: Any) -> Any:
    return {"url": given} if isinstance(given, str) else given


class Part(Typed):
    NEEDS: ClassVar = {"text": ("text",), "refusal": ("refusal",), "image_url": ("image_url",)}
    text: str = ""
    refusal: str = ""
    image_url: Annotated[ImageUrl, BeforeValidator(_text_as_url)] = ImageUrl()

    def translated(self) -> Json:
        if self.type == "image_url":
            return reading.picture_part(self.image_url.url)
        return reading.text_part(self.text or self.refusal)


Parts = Annotated[list[Part], text_as("text")]


class Called(Fields):
    name: str
    arguments: str = "{}"


class Call(Fields):
    id: str = ""
    function: Called


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts = Field(default_factory=list)
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[Call] = Field(default_factory=list)
    tool_call_id: str = ""

    def translated(self) -> Json:
        calls = [tool_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        return reading.message(
            self.role,
            [part.translated() for part in self.content],
            reasoning_content=self.reasoning_content or self.reasoning,
            tool_calls=calls,
            tool_call_id=self.tool_call_id,
        )


class Function(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = Field(default_factory=list)


class ToolChoice(Typed):
    NEEDS: ClassVar = {
        "auto": (),
        "none": (),
        "required": (),
        "function": ("function",),
        "allowed_tools": ("allowed_tools",),
    }
    function: Function = Function(name="")
    allowed_tools: AllowedTools = AllowedTools()


class Prediction(Fields):
    content: Parts


class ChatBody(ChoicesBody):
    REFUSED: ClassVar = {
        "audio": "the model writes only text.",
        "functions": "send tools.",
        "function_call": "send tool_choice.",
        "moderation": "the server has no moderation model.",
        "store": "the server stores nothing.",
        "web_search_options": "the server never uses the network.",
    }

    messages: Annotated[list[Message], Field(min_length=1)]
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: Annotated[ToolChoice, reading.WORD_AS_TYPE] | None = None
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=100)] = 0
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    verbosity: Verbosity | None = None
    prediction: Prediction | None = None
    modalities: list[Literal["text"]] | None = None

    def translate(self, session: Session) -> list[Json]:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true.")
        if self.prediction and "ngram" not in session.drafters:
            raise unsupported("prediction", "it needs the n-gram drafter. Start the server with --draft auto.")
        request = {
            "messages": reading.with_verbosity([message.translated() for message in self.messages], self.verbosity),
            "response_format": self.response_format,
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "prediction": "".join(part.text for part in self.prediction.content) if self.prediction else None,
            **self._tool_fields(),
            **reading.effort_settings(self.reasoning_effort or self.reasoning.effort),
        }
        return [request] * self.n

    def writer(self) -> "ChatWriter":
        return ChatWriter(self)

    def _tool_fields(self) -> Json:
        functions = [tool.function for tool in self.tools]
        choice: Any = self.tool_choice and self.tool_choice.type
        if self.tool_choice and choice == "function":
            choice = reading.named_choice(self.tool_choice.function.name)
        elif self.tool_choice and choice == "allowed_tools":
            allowed = {tool.function.name for tool in self.tool_choice.allowed_tools.tools}
            functions = [function for function in functions if function.name in allowed]
            choice = self.tool_choice.allowed_tools.mode
        tools = [reading.function_tool(each.name, each.description, each.parameters) for each in functions]
        return reading.tool_fields(tools, choice, self.parallel_tool_calls)


class ChatWriter(ChoicesWriter):
    ID_PREFIX, CHUNK_OBJECT = "chatcmpl-", "chat.completion.chunk"

    def __init__(self, body: ChatBody) -> None:
        super().__init__(body, predicted=body.prediction is not None)
        self._choices, self._scored = body.n, body.logprobs
        self._logprobs: dict[int, list[Json]] = defaultdict(list)
        self._calls: Counter[int] = Counter()

    def begin(self, prompt_tokens: int) -> Frames:
        for choice in range(self._choices):
            yield self.choice_frame(choice, {"delta": {"role": "assistant", "content": ""}})

    def add(self, choice: int, chunk: Chunk, spelling: Spelling) -> Frames:
        delta = reading.present({"reasoning_content": chunk.thinking or None, "content": chunk.text or None})
        if logprobs := shown_logprobs(chunk):
            entry = spelling.entry(logprobs)
            self._logprobs[choice].append(entry)
            yield self.choice_frame(choice, {"delta": delta, "logprobs": {"content": [entry]}})
        elif delta:
            yield self.choice_frame(choice, {"delta": delta})
        for call in chunk.tool_calls:
            yield self.choice_frame(choice, {"delta": {"tool_calls": [{"index": self._calls[choice], **call}]}})
            self._calls[choice] += 1
        if chunk.reply:
            self.replies[choice] = chunk.reply
            yield self.choice_frame(choice, {"delta": {}}, chunk.reply)

    def whole(self) -> Json:
        choices = []
        for index, reply in sorted(self.replies.items()):
            message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
            if reply.thinking:
                message["reasoning_content"] = reply.thinking
            if reply.tool_calls:
                message |= {"content": reply.text or None, "tool_calls": list(reply.tool_calls)}
            logprobs = {"content": self._logprobs[index], "refusal": None} if self._scored else None
            choices.append(
                {"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish_reason(reply)}
            )
        return self.envelope("chat.completion", choices) | self.totals()
