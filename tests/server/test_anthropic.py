"""The official `anthropic` package, unchanged."""

from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.server.rig import MESSAGES, WEATHER, asking, called

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"name": "weather", "description": "The weather now.", "input_schema": WEATHER}]
CALLING = f"<think>Hm.</think>I will look.{called('weather', city='Oslo')}{called('weather', city='Köln')}"


class Verdict(pydantic.BaseModel):
    answer: Literal["yes", "no"]


@pytest.fixture(scope="module")
def client(shared_rig):
    with shared_rig.client(anthropic, "Anthropic") as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client, rig):
    def call(**fields):
        fields = {"model": "claude-any", "max_tokens": 500, "messages": HELLO} | fields
        if request.param == "whole":
            return client.messages.parse(**fields)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return call


def test_a_tool_round_trip_is_read_from_the_cache(rig, ask):
    rig.say(CALLING)
    first = ask(tools=TOOLS, thinking={"type": "adaptive"})
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Hm.", "I will look.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("weather", {"city": "Oslo"}), ("weather", {"city": "Köln"})]

    rig.say("Rain.")
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "rain"} for call in calls]
    messages = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = ask(messages=messages, tools=TOOLS, thinking={"type": "adaptive"})
    assert (second.content[0].text, second.stop_reason) == ("Rain.", "end_turn")
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens + first.usage.cache_read_input_tokens


def test_input_tokens_and_cached_ones_add_up_to_the_count(ask, client):
    ask(system="Be brief.", max_tokens=1)
    usage = ask(system="Be brief.", max_tokens=1).usage
    count = client.messages.count_tokens(model="any", system="Be brief.", messages=HELLO).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == count > usage.cache_read_input_tokens > count / 2


def test_the_reason_to_stop_is_told(rig, ask):
    rig.say("one two three")
    stopped = ask(stop_sequences=["five", "two"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one ", "stop_sequence", "two")
    cut = ask(max_tokens=2)
    assert (cut.content[0].text, cut.stop_reason, cut.usage.output_tokens) == ("on", "max_tokens", 2)


def test_a_random_model_fills_a_schema_and_calls_the_tool_that_it_must(ask):
    assert isinstance(ask(output_format=Verdict).parsed_output, Verdict)
    tools = [{"name": "judge", "input_schema": Verdict.model_json_schema() | {"additionalProperties": False}}]
    [call] = ask(tools=tools, tool_choice={"type": "any", "disable_parallel_tool_use": True}).content
    assert Verdict(**call.input).answer in ("yes", "no")


def test_thinking_keeps_to_its_budget_and_can_be_left_out(rig, ask):
    rig.say(f"<think>{'h' * 100}</think>Yes")
    assert 0 < len(ask(thinking={"type": "enabled", "budget_tokens": 10}, max_tokens=20).content[0].thinking) <= 12
    thinking, text = ask(thinking={"type": "adaptive", "display": "omitted"}).content
    assert (thinking.thinking, text.text) == ("", "Yes")


def test_answers_have_every_field_of_the_package_s_types(rig):
    rig.say(CALLING)
    body = asking(MESSAGES, max_tokens=500, tools=TOOLS, thinking={"type": "adaptive"})
    assert len(Message.model_validate(rig.answer(MESSAGES + "?beta=true", body)).content) == 4
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(rig.answer(MESSAGES, body | {"stream": True}))


def test_a_prompt_that_is_too_long_gets_the_words_and_counts_that_claude_code_reads(ask, client):
    messages = [{"role": "user", "content": "x" * 9000}]
    count = client.messages.count_tokens(model="any", messages=messages).input_tokens
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(messages=messages)
    assert refusal.value.body["error"]["message"] == f"prompt is too long: {count} tokens > 8191 maximum"


def test_the_model_is_listed(client):
    assert [model.display_name for model in client.models.list()] == ["tiny-agent"]
