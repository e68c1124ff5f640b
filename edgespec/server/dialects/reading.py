"""What the dialects' bodies have in common: checking their JSON, and the request that they become."""

import json
import re
from abc import abstractmethod
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, NoReturn, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from edgespec.chat.session import Session
from edgespec.server.dialects.writing import Json, Writer
from edgespec.server.failures import Failure, invalid, unsupported
from edgespec.session.settings import Settings

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]

_THINK_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}  # tokens; more effort than this has no budget
_TEMPLATE_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}  # templates know low, medium and high
_VERBOSITIES = {"low": "Keep your answers short.", "high": "Give full, detailed answers."}
_SETTINGS = frozenset(setting.name for setting in fields(Settings))
# Parameters of llama.cpp and vLLM that change an answer, and what to send in their place.
_OTHER_SERVERS = {
    **dict.fromkeys(("grammar", "json_schema", "structured_outputs"), "send schema or regex."),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), "send schema or regex."),
    "ignore_eos": "send min_tokens.",
}
# Claude Code opens its system prompt with a line that changes on every request, so no prefix would ever match.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class Fields(BaseModel):
    """A JSON object. A field that is null counts as absent, and one that is unknown is tolerated."""

    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return present(given) if isinstance(given, dict) else given


class Typed(Fields):
    """An object whose `type` decides which of its fields it must have."""

    NEEDS: ClassVar[dict[str, tuple[str, ...]]]
    type: str

    @model_validator(mode="after")
    def _has_its_fields(self) -> Self:
        if self.type not in self.NEEDS:
            raise ValueError(f"the type {self.type!r} is not supported. The types are {', '.join(self.NEEDS)}")
        for name in self.NEEDS[self.type]:
            if name not in self.model_fields_set:
                raise ValueError(f"the type {self.type!r} needs the field {name.rstrip('_')}")
        return self


class Reasoning(Fields):
    effort: Effort | None = None
    summary: str | None = None


class Body(Fields):
    """The body of a request to generate."""

    REFUSED: ClassVar[dict[str, str]] = {}  # parameters that cannot be honoured, and why
    DEFAULTS: ClassVar[Json] = {}  # the dialect's own, which give way to the server's
    RAW: ClassVar[bool] = False

    model: str = ""
    stream: bool = False
    seed: int | None = None
    top_k: int | None = None
    repeat_penalty: float | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: Json | None = None

    @model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        for name, reason in (_OTHER_SERVERS | self.REFUSED).items():
            if (self.model_extra or {}).get(name) not in (None, False, "", []):
                raise unsupported(name, reason)
        return self

    @abstractmethod
    def translate(self, session: Session) -> list[Json]:
        """The request for each choice, with the settings that this dialect has its own names for."""

    @abstractmethod
    def writer(self) -> Writer: ...

    def requests(self, session: Session, defaults: Json) -> list[Json]:
        """What to submit. Any field that is named like one of `Settings` is that setting."""
        named = {name: value for name, value in (self.model_extra or {}).items() if name in _SETTINGS}
        spelled = {
            "seed": None if self.seed in (None, -1) else self.seed,  # -1 is llama.cpp's word for none
            "top_k": 0 if self.top_k == -1 else self.top_k,  # and vLLM's
            "repetition_penalty": self.repeat_penalty,
            "think": self.enable_thinking,
            "template_args": self.chat_template_kwargs,
        }
        requests = []
        for index, translated in enumerate(self.translate(session)):
            layers = [self.DEFAULTS, defaults, present(translated), present(spelled), named]
            request = {name: value for layer in layers for name, value in layer.items()}
            if arguments := [layer["template_args"] for layer in layers if layer.get("template_args")]:
                request["template_args"] = _merged(arguments)
            if request.get("seed") is not None:
                request["seed"] = (request["seed"] + index) % 2**64
            requests.append(request)
        return requests


AnyFields = TypeVar("AnyFields", bound=Fields)


def parse(kind: type[AnyFields], data: bytes | bytearray) -> AnyFields:
    try:
        given = json.loads(data, parse_constant=_refuse_constant)
    except ValueError as error:
        raise Failure(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise Failure(400, "invalid_json", "The body must be a JSON object.")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]).lstrip(".")
        problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise invalid(param, problem.removeprefix("Value error, ") + ".") from None


def present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def text_as(type_: str) -> BeforeValidator:
    """For a list of parts, which may be given as one string."""
    return BeforeValidator(lambda given: [{"type": type_, "text": given}] if isinstance(given, str) else given)


def _inline(url: str) -> str:
    if not url.startswith("data:"):
        raise ValueError("the server fetches no URL and opens no file. Send the picture as a data: URL")
    return url


DataUrl = Annotated[str, AfterValidator(_inline)]
WORD_AS_TYPE = BeforeValidator(lambda given: {"type": given} if isinstance(given, str) else given)


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def picture_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    return {
        "type": "function",
        "function": present({"name": name, "description": description, "parameters": parameters}),
    }


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def tool_fields(tools: list[Json], choice: str | Json | None, parallel: bool | None) -> Json:
    if tools:
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
    if choice not in (None, "auto", "none"):
        raise invalid("tool_choice", "it asks for a call, but there is no tool to call.")
    return {}


def message(role: str, parts: list[Json], **more: Any) -> Json:
    if role in ("system", "developer"):
        parts = [text_part(_BILLING_HEADER.sub("", part["text"])) if "text" in part else part for part in parts]
    parts = [part for part in parts if part != text_part("")]
    return {"role": role, "content": parts or "", **{name: value for name, value in more.items() if value}}


def with_verbosity(messages: list[Json], verbosity: Verbosity | None) -> list[Json]:
    """Open models have no switch for it, so it is asked for at the end of the system prompt."""
    if verbosity not in _VERBOSITIES:
        return messages
    wish = text_part(_VERBOSITIES[verbosity])
    if messages and messages[0]["role"] in ("system", "developer"):
        return [message("system", [*messages[0]["content"], wish]), *messages[1:]]
    return [message("system", [wish]), *messages]


def effort_settings(effort: Effort | None) -> Json:
    if effort is None:
        return {}
    if effort == "none":
        return {"think": False}
    return {
        "think": True,
        "think_budget": _THINK_BUDGETS.get(effort),
        "template_args": {"reasoning_effort": _TEMPLATE_EFFORTS.get(effort, effort)},
    }


def _merged(arguments: list[Any]) -> Json:
    if not all(isinstance(given, dict) for given in arguments):
        raise invalid("template_args", "Input should be an object.")
    return {name: value for given in arguments for name, value in given.items()}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
