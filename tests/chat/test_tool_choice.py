"""A grammar holds even a random model to `tool_choice`, and to a tool's schema."""

import json

import pytest

import edgespec
from tests.chat.dialects import DIALECTS, answer_in, call_in
from tests.chat.test_tools import ASK, CITY, WEATHER, cities
from tests.tiny import END

SWITCH = {"name": "switch", "parameters": {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}}
CLOSED = {"name": "weather", "parameters": CITY | {"additionalProperties": False}}


def ask(session, **fields):
    request = {"messages": [ASK], "tools": [WEATHER, SWITCH], "temperature": 1, "seed": 1, "max_tokens": 250}
    (reply,) = session.generate([request | fields])
    return reply


@pytest.mark.parametrize("name", DIALECTS)
def test_a_named_tool_is_called_with_valid_arguments_and_a_drafter_changes_no_token(dialect_folder, name):
    folder, named = dialect_folder(name), {"type": "function", "function": {"name": "switch"}}
    plain, drafted = (
        ask(edgespec.load(folder, draft=draft), tool_choice=named, think_budget=3, draft_tokens=3)
        for draft in ("none", folder)
    )
    ((call,), text) = plain.tool_calls, plain.text
    assert (call["function"]["name"], text, plain.finish_reason) == ("switch", "", "tool_calls")
    assert json.loads(call["function"]["arguments"]) in ({"on": True}, {"on": False})
    assert (drafted.tokens, drafted.tool_calls) == (plain.tokens, plain.tool_calls)


@pytest.mark.parametrize("name", DIALECTS)
def test_a_required_call_is_made_by_a_model_that_would_rather_end(actor, name):
    reply = ask(actor(name).says(answer_in(name, "No.")), tool_choice="required", think=False, logit_bias={END: 60})
    assert (reply.text, len(reply.tool_calls)) == ("", 1)


@pytest.mark.parametrize("name", DIALECTS)
def test_none_lets_no_call_begin_and_keeps_the_prompt(actor, name):
    model = actor(name)
    auto, none = (ask(model.says(call_in(name)), tool_choice=choice) for choice in ("auto", "none"))
    assert (cities(auto), none.tool_calls, model.prompts[0]) == (["Oslo"], [], model.prompts[1])
    assert none.tokens[: len(auto.tokens) - 3] != auto.tokens[:-3]


@pytest.mark.parametrize("name", DIALECTS)
def test_a_call_that_the_model_chooses_to_make_is_held_to_the_schema(actor, name):
    model = actor(name).says(call_in(name).replace("city", "town"))
    reply = ask(model, tools=[CLOSED], logit_bias={ord('"'): 20, END: 20})
    assert [list(json.loads(call["function"]["arguments"])) for call in reply.tool_calls] == [["city"]]


@pytest.mark.parametrize("name", DIALECTS)
def test_with_a_schema_too_a_reply_is_a_call_or_matches_it(actor, name):
    model, schema = actor(name), {"properties": {"name": {"type": "string"}}, "type": "object"}
    wanted = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}
    assert cities(ask(model.says(call_in(name)), **wanted)) == ["Oslo"]
    assert ask(model.says(answer_in(name, '{"name": "Al"}')), **wanted).text == '{"name": "Al"}'
    assert "Yes" not in ask(model.says(answer_in(name, "Yes")), **wanted).text


def test_a_schema_that_cannot_be_compiled_leaves_the_tool_usable_and_is_said(actor, notices):
    odd = {"name": "weather", "parameters": {"properties": {"city": {"$ref": "#/nowhere"}}}}
    assert cities(ask(actor("tagged").says(call_in("tagged")), tools=[odd])) == ["Oslo"]
    assert ["'#/nowhere', which is not in it" in notice for notice in notices()] == [True]


def test_tools_whose_grammar_is_too_large_stay_usable_and_that_is_said(actor, notices, monkeypatch):
    monkeypatch.setattr(
        "edgespec.chat.grammar.values._json_scalar", lambda *given: "no_such_rule" * ("maxLength" in given[0])
    )
    assert cities(ask(actor("tagged").says(call_in("tagged")), tool_choice="required")) == ["Oslo"]
    assert ["not held to their schemas" in notice for notice in notices()] == [True]
