"""Every item, block and tool that the official packages can send gets a reply."""

import typing
from collections import abc

import pytest
import typing_extensions
from anthropic.types.beta import BetaContentBlockParam, BetaThinkingConfigParam, BetaToolUnionParam
from openai.types.beta import BetaResponseInputItemParam
from openai.types.chat import ChatCompletionMessageParam, ChatCompletionToolUnionParam
from openai.types.responses import ResponseInputItemParam, ToolParam

from tests.server.rig import CHAT, MESSAGES, RESPONSES, asking

HELLO = {"role": "user", "content": "Hello"}
_PLAIN = {str: "a", int: 1, float: 0.5, bool: False, object: {}}
_WRAPPERS = (typing.Annotated, typing_extensions.Required, typing_extensions.NotRequired)


def examples(kind, depth=4):
    """Values of a type, with every field set. They cover each choice of a union, though not each combination."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in _WRAPPERS:
        return examples(arguments[0], depth)
    if origin is typing.Literal:
        return [arguments[0]]
    if origin is typing.Union:
        return [value for choice in arguments for value in examples(choice, depth)]
    if origin in (list, abc.Iterable, abc.Sequence):
        return [examples(arguments[0], depth)]
    if origin is dict:
        return [{}]
    if typing_extensions.is_typeddict(kind) and depth:
        fields = {name: examples(hint, depth - 1) for name, hint in typing.get_type_hints(kind).items()}
        varied = max(len(fields.get(name, [])) for name in ("type", "content", "source", "output", "tool")) or 1
        return [{name: it[index % len(it)] for name, it in fields.items() if it} for index in range(varied)]
    return [_PLAIN[kind]] if kind in _PLAIN else []


def in_history(role):
    return lambda block: {"messages": [HELLO, {"role": role, "content": [block]}, HELLO, HELLO]}


@pytest.mark.parametrize(
    ("route", "kind", "fields"),
    [
        (CHAT, ChatCompletionMessageParam, lambda message: {"messages": [HELLO, message, HELLO]}),
        (CHAT, ChatCompletionToolUnionParam, lambda tool: {"tools": [tool]}),
        (RESPONSES, ResponseInputItemParam, lambda item: {"input": [HELLO, item, HELLO]}),
        (RESPONSES, BetaResponseInputItemParam, lambda item: {"input": [HELLO, item, HELLO]}),
        (RESPONSES, ToolParam, lambda tool: {"tools": [tool]}),
        (MESSAGES, BetaContentBlockParam, in_history("user")),
        (MESSAGES, BetaContentBlockParam, in_history("assistant")),
        (MESSAGES, BetaToolUnionParam, lambda tool: {"tools": [tool]}),
        (MESSAGES, BetaThinkingConfigParam, lambda thinking: {"thinking": thinking}),
    ],
)
def test_every_type_gets_a_reply(rig, route, kind, fields):
    values = [value for value in examples(kind) if value.get("type") != "item_reference"]  # which names a stored item
    assert len(values) > 1
    for value in values:
        rig.answer(route, asking(route, max_tokens=1, **fields(value)))
