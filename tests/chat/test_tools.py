"""Tools are described, called, answered and kept, in each family's manner."""

import json
import runpy
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Literal

import pytest

import edgespec
from edgespec import InputError, Library, UsageError
from tests.chat.dialects import DIALECTS, answer_in, call_in

CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 8}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": CITY}}
ASK = {"role": "user", "content": "Is it wet?"}


def weather(city: str) -> dict:
    """Tells it."""
    return {"Oslo": {"sky": "sleet"}, "Rome": {"sky": "sun"}}[city]


def cities(reply):
    return [json.loads(call["function"]["arguments"])["city"] for call in reply.tool_calls]


def roles(chat):
    return " ".join(message.role for message in chat.messages)


@pytest.mark.parametrize("name", DIALECTS)
def test_a_function_is_run_and_the_next_reply_reads_only_its_result(actor, notices, name):
    model = actor(name)
    chat = model.says(call_in(name), answer_in(name, "Yes."), answer_in(name, "Ok.")).chat(tools=[weather])
    assert chat.send("Is it wet?").text == "Yes."
    _, called, result, answered = chat.messages
    assert (called.content, cities(called), called.finish_reason) == ("", ["Oslo"], "tool_calls")
    assert (result.content, result.tool_call_id) == ('{"sky": "sleet"}', called.tool_calls[0]["id"])
    assert answered.stats.cached_tokens >= called.stats.prompt_tokens + len(called.tokens) - 1
    assert "Tells it." in model.prompt and "sleet" in model.prompt
    assert chat.send("Thanks").stats.cached_tokens >= answered.stats.prompt_tokens
    assert sum("a plain prompt describes them" in notice for notice in notices()) == (name == "no tools")


@pytest.mark.parametrize("name", DIALECTS)
def test_the_prompt_does_not_depend_on_a_clients_ids_spacing_or_order_of_results(actor, name):
    def request(ids, spacing, order):
        calls = [
            {"id": id, "function": {"name": "weather", "arguments": json.dumps({"city": city}, **spacing)}}
            for id, city in zip(ids, ("Tromsø", "Rome"), strict=True)
        ]
        results = [{"role": "tool", "tool_call_id": ids[at], "content": ("sleet", "sunny")[at]} for at in order]
        messages = [ASK, {"role": "assistant", "tool_calls": calls}, *results, {"role": "user", "content": "Well?"}]
        return {"messages": messages, "tools": [WEATHER], "max_tokens": 1}

    model = actor(name)
    for each in (request("ab", {}, (0, 1)), request(("call_1", "toolu_2"), {"indent": 2}, (1, 0))):
        list(model.says("x").generate([each]))
    assert model.prompts[0] == model.prompts[1]
    places = [model.prompt.index(part) for part in ("Tromsø", "sleet", "sunny", "Well?")]
    assert places == sorted(places) and "Rome" in model.prompt


def test_several_calls_stream_whole_and_wait_for_their_results(actor):
    both = f"Looking.\n{call_in('tagged')}\n{call_in('tagged', 'Rome')}"
    model = actor("tagged")
    chat = model.says(both, "Mixed.").chat(tools=[WEATHER], stop="Rome")
    chunks = list(chat.stream("Is it wet?"))
    reply = chunks[-1].reply
    assert (reply.text, cities(reply), reply.finish_reason) == ("Looking.", ["Oslo", "Rome"], "tool_calls")
    assert [chunk.tool_calls for chunk in chunks if chunk.tool_calls] == [[call] for call in reply.tool_calls]
    assert reply.to_dict()["tool_calls"] == chat.conversation.pending_calls
    first, second = (call["id"] for call in reply.tool_calls)
    chat.add_result(second, "sun")
    with pytest.raises(UsageError, match="no result yet"):
        chat.continue_reply()
    with pytest.raises(InputError, match="No call with the id"):
        chat.send_results({first: "kept by no one", second: "again"})
    assert chat.send_results({first: ["sleet"]}).text == "Mixed."

    (one,) = model.says(both).generate([{"messages": [ASK], "tools": [WEATHER], "parallel_tool_calls": False, "id": 7}])
    assert (cities(one), one.finish_reason, one.to_dict()["id"]) == (["Oslo"], "tool_calls", 7)


def test_the_agent_example_runs_both_of_its_functions(actor, monkeypatch, capsys):
    calls = [("price", {"item": "Kettle"}), ("multiply", {"a": 24.5, "b": 17})]
    written = [f"<tool_call>\n{json.dumps({'name': name, 'arguments': given})}\n</tool_call>" for name, given in calls]
    model = actor("tagged")
    monkeypatch.setattr(edgespec, "load", lambda name: model.says(*written, "Done."))
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "agent.py"))
    assert capsys.readouterr().out == "Done.\n"
    assert "416.5" in model.prompt and "Error" not in model.prompt


def test_a_call_that_was_cut_short_is_text_until_it_is_continued(actor):
    chat = actor("tagged").says(f"So. {call_in('tagged')}").chat(tools=[WEATHER])
    assert chat.send("Is it wet?", max_tokens=12).text == 'So. <tool_call>\n{"name'
    list(chat.continue_reply())
    assert (chat.messages[1].content.strip(), cities(chat.messages[1])) == ("So.", ["Oslo"])


@pytest.mark.parametrize("name", ["tagged", "xml", "bracketed"])
def test_a_reply_that_was_cut_in_or_after_its_second_call_goes_on_to_make_each_once(actor, tmp_path, name):
    model, both = actor(name), f"{call_in(name)}\n{call_in(name, 'Rome')}"
    length = len(model.session.encode(both))
    for most in (length - 6, length):
        chat = model.says(both).chat(tools=[WEATHER])
        assert cities(chat.send("Is it wet?", max_tokens=most))[0] == "Oslo"
        chat.save(tmp_path / "cut")
        chat = model.session.resume(tmp_path / "cut")
        list(chat.continue_reply())
        assert (chat.messages[1].content, cities(chat.messages[1])) == ("", ["Oslo", "Rome"])


def test_thinking_stays_in_the_cache_while_tools_are_used_even_if_the_template_drops_it(actor):
    name = "calls in content"
    model = actor(name)
    chat = model.says(f"<think>\nplan\n</think>\n\n{call_in(name)}", "Yes.", "Ok.").chat(tools=[weather])
    reply, called = chat.send("Is it wet?"), chat.messages[1]
    assert reply.stats.cached_tokens == called.stats.prompt_tokens + len(called.tokens) - 1
    assert model.prompt.endswith("answer in plain text, with no call.<|im_end|>\n<|im_start|>assistant\n")
    chat.send("Thanks")
    assert (
        "plan" not in model.prompt and f"{call_in(name)}<|im_end|>\n<|im_start|>user\n<tool_response>" in model.prompt
    )


def test_a_model_that_does_not_think_gets_its_results_with_no_reminder_to_answer(actor):
    model = actor("calls in content")
    model.says(call_in("tagged"), "Yes.").chat(tools=[weather], think=False).send("Is it wet?")
    assert "</tool_response><|im_end|>" in model.prompt and "plain text" not in model.prompt


def test_a_failure_goes_back_to_the_model_and_the_loop_is_bounded(actor, notices):
    unenforced = call_in("tagged")  # in another family's format
    calls = [call_in("xml", "Lima"), unenforced.replace("city", "town"), unenforced.replace("weather", "rain")]
    chat = actor("xml").says(*calls, call_in("xml")).chat(tools=[weather], max_tool_rounds=3)
    assert chat.send("Is it wet?").finish_reason == "tool_calls"
    failed, misspelt, unknown = (message.content for message in chat.messages if message.role == "tool")
    assert failed == "Error: KeyError: 'Lima'" and "town" in misspelt and "no tool called rain" in unknown
    assert ["after 3 rounds" in notice for notice in notices()] == [True]


def test_nothing_runs_after_a_cancel_or_once_the_caller_has_moved_on(actor):
    model, cancel = actor("tagged"), Event()
    chat = model.says(call_in("tagged")).chat(tools=[weather])
    for chunk in chat.stream("Is it wet?", cancel=cancel):
        if chunk.reply:
            cancel.set()
    model.says(call_in("tagged"), "Fine.")
    stream = chat.stream("Again?")
    next(chunk for chunk in stream if chunk.reply)
    chat.send("Never mind.")
    assert (list(stream), roles(chat)) == ([], "user assistant user assistant user assistant")
    assert model.prompt.count("The tool was not run.") == 2


def test_arguments_reach_a_function_as_its_types(actor):
    @dataclass
    class Place:
        lat: float

    def weather(place: Place, json: Literal["C", "F"] = "C"):
        return Place(place.lat + len(json))

    call = call_in("tagged").replace('{"city": "Oslo"}', '{"place": {"lat": 59}}')
    chat = actor("tagged").says(call, "Cold.").chat(tools=[weather])
    chat.send("Is it wet?")
    parameters = chat.tools[0]["function"]["parameters"]
    assert (parameters["required"], parameters["properties"]["json"]["enum"]) == (["place"], ["C", "F"])
    assert chat.messages[2].content == '{"lat": 60.0}'


def untyped(city): ...
def unusual(city: Event): ...


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": WEATHER}, "must be a list"),
        ({"tools": [WEATHER, weather]}, "Two tools are called weather"),
        ({"tools": [{"name": "a b"}]}, "name of tool 1"),
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        ({"tools": [{"name": f"t{n}"} for n in range(513)]}, "limit of 512"),
        ({"tools": [untyped]}, "city of untyped must have a type"),
        ({"tools": [unusual]}, "cannot be described"),
        ({"tools": [lambda: 1]}, "with a name"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [WEATHER], "tool_choice": "rain"}, "name of one of the tools"),
    ],
)
def test_bad_tools_are_refused(tiny, options, cause):
    with pytest.raises(InputError, match=cause):
        edgespec.load(tiny()).chat(tools=options.get("tools")).send("hi", tool_choice=options.get("tool_choice"))


def test_calls_and_results_are_stored_searched_exported_and_imported(actor, tmp_path):
    session = actor("tagged").says(call_in("tagged"), "Yes.")
    with Library() as library:
        chat = library.track(session.chat(tools=[weather]))
        chat.send("Is it wet?")
        assert library.load(library.id_of(chat)) == chat.conversation
        assert [library.search(word)[0].snippet for word in ("oslo", "sleet")] == [
            'weather({"city": "Oslo"})',
            '{"sky": "sleet"}',
        ]
    chat.save(tmp_path / "chat.edgespec")
    assert session.resume(tmp_path / "chat.edgespec").conversation == chat.conversation
    for suffix in ("json", "md"):
        edgespec.export_conversation(chat.conversation, tmp_path / f"chat.{suffix}")
    (imported,), skipped = edgespec.import_conversations(tmp_path / "chat.json")
    assert (imported.tools, skipped) == (chat.tools, [])
    for new, old in zip(imported.messages, chat.messages, strict=True):
        assert (new.content, new.tool_calls, new.tool_call_id) == (old.content, old.tool_calls, old.tool_call_id)
    assert '```\nweather({"city": "Oslo"})\n```\n\n## Tool\n\n```\n{"sky"' in (tmp_path / "chat.md").read_text()
