"""Requests for the next message of a conversation, and for the items given to `Session.generate`."""

import datetime
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from edgespec.chat.fitting import fit, prompt_within
from edgespec.chat.grammar.calls import compiling_call_grammar
from edgespec.chat.items import Asked, Item, read_item
from edgespec.chat.messages import Conversation, Message
from edgespec.chat.prompts import check_pictures, prompt_of, waypoints, with_newest_pictures
from edgespec.chat.template.dates import date_for
from edgespec.chat.template.rendering import Framing, Renderer, own_tokens
from edgespec.chat.template.thinking import choose_thinking, thinking_marks
from edgespec.chat.tools.definitions import ToolChoice
from edgespec.errors import InputError
from edgespec.models.model import Model
from edgespec.models.prompt import Prompt
from edgespec.notices import notice_once
from edgespec.session.output.parser import ReplyParser
from edgespec.session.output.writer import ReplyWriter
from edgespec.session.processors import can_go_on
from edgespec.session.request import Request, raw_request
from edgespec.session.settings import Settings

_REPLY_ROOM = 1024  # tokens kept free for a reply of no set length, or a quarter of the context if that is less
_TAIL = 64  # tokens at the end of a prompt that show whether it opens or closes the thinking


def next_request(
    model: Model, conversation: Conversation, settings: Settings, choice: ToolChoice, begun: Message | None = None
) -> tuple[Request, Conversation]:
    """The request for the message that follows a conversation, which `begun` has started; and what is then in view."""
    date = datetime.date.fromisoformat(conversation.date) if conversation.date else None
    renderer = _renderer(model, settings, Framing(system=conversation.system, tools=conversation.tools, date=date))
    check_pictures(model, conversation.messages)
    room = min(settings.max_tokens or _REPLY_ROOM, model.context_length // 4)
    # A reply keeps its view for as long as it can.
    held = prompt_within(model, renderer, conversation, model.context_length - 1) if begun else None
    prompt, fitted = (held, conversation) if held else fit(model, renderer, conversation, room)
    request = _request(model, renderer, fitted.in_view, prompt, settings, choice, begun)
    if request.begun and len(request.prompt) >= model.context_length:
        prompt, fitted = fit(model, renderer, conversation, room, request.begun)
        request = _request(model, renderer, fitted.in_view, prompt, settings, choice, begun)
        if len(request.prompt) >= model.context_length:
            raise InputError(
                f"This reply fills the model's context of {model.context_length:,} tokens, so it cannot go on. "
                "Send a new message."
            )
    return request.checked(model), fitted


def item_request(model: Model, item: Item, settings: Settings, *, raw: bool, system: str | None) -> Request:
    """Unlike a chat, a single request is never shortened to fit."""
    asked = read_item(item, settings, raw=raw, system=system)
    if asked.model and PurePath(asked.model).name.lower() != PurePath(model.name).name.lower():
        notice_once(f"Requests that name the model {asked.model} are answered by {model.name}.")
    request = (
        _messages_request(model, asked) if asked.messages else raw_request(model, asked.raw_prompt, asked.settings)
    )
    return replace(request, id=asked.id).checked(model)


def thinks_unasked(model: Model) -> bool | None:
    """None if the model cannot think at all."""
    renderer = _renderer(model, Settings(), Framing())
    prompt = prompt_of(model, renderer, [Message("user", "Hello")])
    by_default = renderer.traits.thinks_by_default or renderer.opens_thinking(model.tokenizer.decode(prompt.tokens))
    if not (by_default or renderer.traits.has_switch):
        return None
    return by_default if renderer.framing.think is None else renderer.framing.think


def fingerprint(model: Model, request: Request, begun: Message | None = None) -> str:
    """Equal for requests that give the same reply from its first token on. Empty if `begun` is not part of that."""
    split = len(request.prompt) - request.begun
    settings = request.settings.replace(max_tokens=None, draft_tokens=None, prediction=None).to_dict()
    parts = (model.identity, request.prompt.content[:split], settings, *filter(None, [request.grammar]))
    own = f"{zlib.crc32(repr(parts).encode()):08x}"
    if begun and (begun.fingerprint, own_tokens(model.tokenizer, begun)) != (own, list(request.tokens_begun)):
        return ""
    return own


def certain_part(model: Model, request: Request, begun: Message) -> Message:
    """A reply that is being continued, less an unfinished call or mark at its end, which will come out again."""
    writer = ReplyWriter(model, request)
    held = writer.finish("length")
    content, thinking = begun.content.removesuffix(held.text), begun.thinking.removesuffix(held.thinking)
    calls, sources = tuple(writer.begun.tool_calls), begun.sources if not held.text else ()
    return replace(begun, content=content, thinking=thinking, tool_calls=calls, sources=sources)


def _messages_request(model: Model, asked: Asked) -> Request:
    check_pictures(model, asked.messages)
    messages, settings = with_newest_pictures(model, asked.messages), asked.settings
    framing = Framing(system=asked.system, tools=asked.tools.definitions, date=date_for(asked.messages))
    renderer = _renderer(model, settings, framing)
    prompt = prompt_of(model, renderer, messages)
    request = _request(model, renderer, messages, prompt, settings, asked.tools.choice, asked.begun)
    # Clients put one agent's words to another for a decision, under a schema or a required call, but never a regex.
    if asked.begun and settings.regex is None and not can_go_on(model, request):
        notice_once("A request ends with a reply that cannot begin what it asks for, so a new reply follows that one.")
        return _messages_request(model, replace(asked, messages=(*asked.messages, asked.begun), begun=None))
    assert request.parser is not None
    request.parser.repeats_held = False  # a client keeps all of the start that it gave, such as a `{`
    return request


def _renderer(model: Model, settings: Settings, framing: Framing) -> Renderer:
    arguments, think = settings.template_args, choose_thinking(model, settings)
    return Renderer(
        model.tokenizer, replace(framing, think=think, arguments=arguments, image_tiles=settings.image_tiles)
    )


def _request(
    model: Model,
    renderer: Renderer,
    messages: Sequence[Message],
    prompt: Prompt,
    settings: Settings,
    choice: ToolChoice,
    begun: Message | None,
) -> Request:
    tail = model.tokenizer.decode(prompt.tokens[-_TAIL:])
    opened, salt = renderer.opens_thinking(tail), str(zlib.crc32(repr(list(prompt.content)).encode()))
    grammar = compiling_call_grammar(model, renderer.traits, renderer.framing.tools, choice, settings)
    syntax = replace(renderer.syntax(choice), thought_may_answer=settings.schema is None and settings.regex is None)
    request = Request(
        prompt=prompt,
        settings=settings,
        parser=ReplyParser(syntax, opened=opened, salt=salt),
        grammar=grammar,
        marks_as_text=grammar is not None,
        thinking=thinking_marks(model, renderer, settings, tail, into_answer=grammar is None),
        waypoints=() if model.trimmable else waypoints(model, renderer, messages, prompt),
    )
    if begun is None:
        return request
    # Its own ids, unless it has none, was cut at a stop string or came from another model.
    if own := own_tokens(model.tokenizer, begun):
        writer = ReplyWriter(model, _continuing(request, own))
        said = writer.begun + writer.finish("length")
        if (said.text, tuple(said.tool_calls)) == (begun.content, begun.tool_calls):
            return writer.request
    if begun.tool_calls:
        raise InputError("This reply has called a tool, so it cannot go on. Give the tool's result.")
    return _continuing(request, model.tokenizer.encode_escaped(renderer.written(begun, opened=opened)))


def _continuing(request: Request, tokens: list[int]) -> Request:
    return replace(request, prompt=request.prompt.extended(tokens), begun=len(tokens))
