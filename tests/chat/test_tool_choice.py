"""A grammar holds even a random model to `tool_choice`, and to a tool's schema."""

import json

import pytest

import edgespec
from edgespec import Library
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


CHOICES = {
    "required": {"tool_choice": "required"},
    "named": {"tool_choice": "switch"},
    "one call": {"tool_choice": "required", "parallel_tool_calls": False},
    "none": {"tool_choice": "none"},
}
ONLY_ON = {"name": "switch", "parameters": SWITCH["parameters"] | {"additionalProperties": False}}


@pytest.fixture(scope="module")
def session(dialect_folder):
    """A random model, which makes a call only when a grammar makes it."""
    with edgespec.load(dialect_folder("tagged"), draft="ngram") as session:
        yield session


def chat_after(session, **options):
    chat = session.chat(tools=[ONLY_ON], temperature=1, seed=1, think=False, max_tokens=120)
    chat.send("Dark?", **options)
    return chat


def gist(message):
    """A cut shows the blank space before a call, which a whole reply leaves out."""
    return message.tokens, message.content.lstrip(), message.tool_calls, message.tool_choice


@pytest.mark.parametrize("choice", CHOICES)
def test_a_reply_is_continued_and_replayed_under_its_own_choice_of_tool(session, choice):
    whole = chat_after(session, **CHOICES[choice]).messages[-1]
    assert bool(whole.tool_calls) == (choice != "none")
    for cut in (1, 20, len(whole.tokens) - 2):
        chat = chat_after(session, **CHOICES[choice], max_tokens=cut)
        list(chat.continue_reply(max_tokens=120 - cut))
        assert gist(chat.messages[-1]) == gist(whole)
    assert chat.compare().identical


def test_a_reply_that_may_make_one_call_makes_no_second_when_it_is_continued(actor):
    session = actor("tagged").says(call_in("tagged") + "\n" + call_in("tagged", "Rome"))
    chat = session.chat(tools=[WEATHER])
    chat.send("Wet?", parallel_tool_calls=False, max_tokens=10)
    for _ in range(2):
        list(chat.continue_reply())
        assert cities(chat.messages[-1]) == ["Oslo"]


def reopened(session, chat, way, folder):
    path = folder / "chat.edgespec"
    if way == "branch":
        return chat.branch()
    if way == "save":
        chat.save(path)
        return session.resume(path)
    if way == "export":
        edgespec.export_conversation(chat.conversation, path)
        return session.chat(edgespec.import_conversations(path)[0][0])
    with Library(folder) as library:
        return session.chat(library.load(library.add(chat.conversation).id))


@pytest.mark.parametrize("way", ["branch", "save", "export", "library"])
def test_a_stored_reply_keeps_its_choice_of_tool(session, way, tmp_path):
    options = {"tool_choice": "switch", "parallel_tool_calls": False}
    chat = reopened(session, chat_after(session, **options, max_tokens=5), way, tmp_path)
    assert chat.compare().identical
    list(chat.continue_reply())
    assert gist(chat.messages[-1]) == gist(chat_after(session, **options).messages[-1])


def test_a_reply_that_the_library_holds_only_in_pieces_keeps_its_choice_of_tool(session, tmp_path):
    with Library(tmp_path) as library:
        chat = library.track(session.chat(tools=[ONLY_ON], think=False))
        stream = chat.stream("Dark?", tool_choice="none", logit_bias={ord("a"): 99})
        while len(chat.messages[-1].content) < 3:
            next(stream)
        stored = library.load(library.id_of(chat)).messages[-1]
        stream.close()
    assert (stored.content, stored.tokens, stored.tool_choice.mode) == ("aaa", (), "none")


@pytest.mark.parametrize("name", DIALECTS)
@pytest.mark.parametrize("tools", [[], [WEATHER]])
def test_a_forced_call_whose_tool_is_gone_goes_on_only_under_another_choice(dialect_folder, name, tools):
    with edgespec.load(dialect_folder(name), draft="none") as session:
        chat = chat_after(session, tool_choice="switch", max_tokens=1)
        chat.tools, before = tools, chat.messages
        with pytest.raises(edgespec.UsageError, match="cannot be replayed"):
            chat.compare()
        with pytest.raises(edgespec.InputError, match="had to call a tool that is gone"):
            chat.continue_reply()
        assert chat.messages == before
        list(chat.continue_reply(tool_choice="auto", max_tokens=2))
        assert chat.messages[-1].tool_choice.mode == "auto"


def test_a_forced_call_holds_for_one_reply_and_a_limit_of_one_call_for_those_to_its_results(actor):
    def weather(city: str) -> str:
        return "Sleet."

    two_calls = call_in("tagged", "Rome") + "\n" + call_in("tagged", "Bern")
    chat = actor("tagged").says(call_in("tagged"), two_calls, "Wet.").chat(tools=[weather])
    assert chat.send("Wet?", tool_choice="weather", parallel_tool_calls=False).text == "Wet."
    assert [cities(message) for message in chat.messages if message.tool_calls] == [["Oslo"], ["Rome"]]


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
