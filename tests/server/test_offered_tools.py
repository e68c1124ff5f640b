"""Which tools the model is offered, as a conversation loads and withdraws them."""

import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from edgespec import limits
from tests.server.rig import CHAT, MESSAGES, RESPONSES, WEATHER, asking, called

HELLO = {"role": "user", "content": "Hello"}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": WEATHER}


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": WEATHER, **fields}


def anthropic_tool(name, **fields):
    return {"name": name, "input_schema": WEATHER, **fields}


@pytest.mark.parametrize(
    ("route", "hosted"),
    [(MESSAGES, {"type": "web_search_20250305", "name": "web_search"}), (RESPONSES, {"type": "code_interpreter"})],
)
def test_a_hosted_tool_is_left_out_with_a_notice(rig, notices, route, hosted):
    rig.answer(route, asking(route, tools=[hosted, function("a")]))
    assert rig.offered() == ["a"]
    assert hosted["type"] in notices()[0]


def test_claude_code_s_deferred_tools_are_offered_once_they_are_referred_to(rig):
    tools = [anthropic_tool("find"), *(anthropic_tool(name, defer_loading=True) for name in "abc")]

    def offered(*messages, **fields):
        rig.answer(MESSAGES, asking(MESSAGES, **{"tools": tools, "messages": [HELLO, *messages]} | fields))
        return rig.offered()

    def changed(kind, tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "b"}]}
    assert offered() == ["find"]
    assert offered({"role": "user", "content": [result]}) == ["find", "b"]
    assert offered(tool_choice={"type": "tool", "name": "c"}) == ["find", "c"]
    assert offered(
        changed("tool_addition", {"type": "tool_reference", "name": "a"}),
        changed("tool_addition", {"type": "tool_definition", "definition": anthropic_tool("new")}),
        changed("tool_addition", {"type": "tool_definition", "definition": {"name": "faulty", "input_schema": 1}}),
        changed("tool_removal", {"type": "tool_reference", "name": "find"}),
    ) == ["a", "new"]
    assert offered(tools=[*tools, {"type": "tool_search_tool_regex_20251119"}]) == ["find", "a", "b", "c"]


@pytest.mark.parametrize("streamed", [False, True])
def test_codex_finds_a_tool_by_its_own_search_and_calls_it(rig, streamed):
    sky = {"type": "namespace", "name": "sky", "description": "", "tools": [function("weather", defer_loading=True)]}
    history = [{"type": "additional_tools", "role": "developer", "tools": [function("wait")]}, HELLO]

    def respond():
        fields = {"model": "any", "input": history, "extra_body": {"tools": [SEARCH, sky]}}
        with rig.client(openai, "OpenAI") as client:
            if not streamed:
                return Response.model_validate(client.responses.create(**fields).to_dict())
            with client.responses.stream(**fields) as stream:
                return stream.get_final_response()

    rig.say(called("tool_search", city="Oslo"))
    [search] = respond().output
    assert rig.offered() == ["tool_search", "wait"]
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"city": "Oslo"})

    history += [search, {"type": "tool_search_output", "call_id": search.call_id, "tools": [sky]}]
    rig.say(called("sky__weather", city="Oslo"))
    [call] = respond().output
    assert (call.namespace, call.name) == ("sky", "weather")
    assert f"{called('tool_search', city='Oslo')}<|im_end|>\n<|im_start|>tool\nTools that" in rig.prompt()


def test_a_configuration_update_changes_the_tools_and_the_effort(rig):
    def offered(tools):
        update = {"type": "configuration_update", "tools": tools, "reasoning": {"effort": "low"}}
        rig.answer(RESPONSES, asking(RESPONSES, input=[HELLO, update], tools=[function("a"), function("b")]))
        return rig.offered()

    assert offered({"add": [{"definition": function("c")}], "remove": [{"type": "function", "name": "a"}]}) == [
        "b",
        "c",
    ]
    assert offered({"replace": [{"reference": {"type": "function", "name": "b"}}]}) == ["b"]
    assert rig.submitted[-1]["template_args"] == {"reasoning_effort": "low"}


def test_a_chat_s_custom_tool_is_called_with_its_text(rig):
    rig.say(called("patch", input="+ line\n"))
    body = asking(CHAT, max_tokens=200, tools=[{"type": "custom", "custom": {"name": "patch"}}])
    [call] = ChatCompletion.model_validate(rig.answer(CHAT, body)).choices[0].message.tool_calls
    assert (call.custom.name, call.custom.input) == ("patch", "+ line\n")
    with rig.client(openai, "OpenAI") as client:
        deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(model="any", stream=True, **body)]
    assert [each.to_dict()["custom"] for delta in deltas for each in delta.tool_calls or ()] == [call.custom.to_dict()]


def test_tools_that_a_history_brings_in_past_the_limit_are_left_out(rig, notices, monkeypatch):
    monkeypatch.setattr(limits, "TOOLS", 3)
    added = {"type": "additional_tools", "tools": [function(name) for name in "abcd"]}
    rig.answer(RESPONSES, asking(RESPONSES, input=[added, HELLO], tools=[function("own")]))
    assert rig.offered() == ["own", "a", "b"]
    assert "more than 3 tools" in notices()[0]


def test_a_faulty_tool_that_a_history_brings_in_is_left_out_alone(rig, notices):
    sky = {"type": "namespace", "name": "sky", "tools": [function("rain"), function("a b"), {}, function("sun")]}
    found = {"type": "tool_search_output", "call_id": "1", "tools": [sky]}
    rig.answer(RESPONSES, asking(RESPONSES, input=[HELLO, found]))
    assert rig.offered() == ["sky__rain", "sky__sun"]

    result = {"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "a b"}]}
    tools = [anthropic_tool("find"), anthropic_tool("a b", defer_loading=True)]
    rig.answer(MESSAGES, asking(MESSAGES, tools=tools, messages=[HELLO, {"role": "user", "content": [result]}]))
    assert rig.offered() == ["find"]
    assert "cannot be read" in notices()[0]
