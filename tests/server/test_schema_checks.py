"""The part of a `response_format` that no grammar can hold is checked, streamed or not."""

import pytest

from tests.server.rig import CHAT, asking, called

ADDRESS = {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)(?!root)[a-z.]+@[a-z.]+$"}
SCHEMA = {"type": "object", "properties": {"to": ADDRESS}, "required": ["to"]}
WANTED = {"response_format": {"type": "json_schema", "json_schema": {"name": "Mail", "schema": SCHEMA}}}


def test_an_address_under_look_ahead_is_the_answer(rig):
    rig.say('{"to": "ada@example.org"}')
    answer = rig.answer(CHAT, asking(CHAT, max_tokens=99, **WANTED))
    assert answer["choices"][0]["message"]["content"] == '{"to": "ada@example.org"}'


@pytest.mark.parametrize("stream", [False, True])
def test_a_mismatch_is_an_error(rig, stream):
    rig.say('{"to": "root@example.org"}')
    response = rig.call(CHAT, asking(CHAT, max_tokens=99, stream=stream, **WANTED))
    assert response.status == (200 if stream else 400)
    assert "does not match the schema's pattern at $.to" in response.text and '"stop"' not in response.text


def test_a_tool_call_is_not_checked_as_an_answer(rig):
    rig.say(called("look"))
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    answer = rig.answer(CHAT, asking(CHAT, max_tokens=99, tools=tools, **WANTED))
    assert answer["choices"][0]["finish_reason"] == "tool_calls"
