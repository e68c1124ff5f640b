"""The official `openai` package, unchanged."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.server.rig import CHAT, COMPLETIONS, ENDLESS, RESPONSES, WEATHER, asking, called

HELLO = [{"role": "user", "content": "Hello"}]
FUNCTION = {"name": "weather", "description": "The weather now.", "parameters": WEATHER, "strict": True}
TWO_CALLS = f"<think>Two cities.</think>I will look.{called('weather', city='Oslo')}{called('weather', city='Köln')}"


class Ticket(pydantic.BaseModel):
    kind: Literal["bug", "wish"]
    urgent: bool


@pytest.fixture(scope="module")
def client(shared_rig):
    with shared_rig.client(openai, "OpenAI", "/v1") as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    def streamed(**fields):
        with client.chat.completions.stream(model="any", stream_options={"include_usage": True}, **fields) as stream:
            return stream.get_final_completion()

    return (
        streamed
        if request.param == "streamed"
        else lambda **fields: client.chat.completions.parse(model="any", **fields)
    )


@pytest.fixture(params=["whole", "streamed"])
def respond(request, client):
    def streamed(**fields):
        with client.responses.stream(model="any", **fields) as stream:
            return stream.get_final_response()

    return streamed if request.param == "streamed" else lambda **fields: client.responses.parse(model="any", **fields)


def test_a_chat_keeps_thinking_apart_and_counts_it(rig, chat):
    rig.say("<think>Hm.</think>Grüß\u2028dich")
    completion = chat(messages=HELLO)
    message, usage = completion.choices[0].message, completion.usage
    assert (message.content, message.reasoning_content) == ("Grüß\u2028dich", "Hm.")
    assert (completion.model, completion.choices[0].finish_reason) == ("tiny-agent", "stop")
    assert (usage.prompt_tokens, usage.completion_tokens) == (rig.session.count_tokens({"messages": HELLO}), 19)
    assert 3 <= usage.completion_tokens_details.reasoning_tokens <= 5


def test_a_chat_makes_a_tool_round_trip_from_its_cache(rig, chat):
    tools = [{"type": "function", "function": FUNCTION}]
    rig.say(TWO_CALLS)
    first = chat(messages=HELLO, tools=tools)
    message = first.choices[0].message
    assert (first.choices[0].finish_reason, message.content) == ("tool_calls", "I will look.")
    assert [call.function.parsed_arguments for call in message.tool_calls] == [{"city": "Oslo"}, {"city": "Köln"}]
    assert len({call.id for call in message.tool_calls}) == 2

    rig.say("Rain.")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in message.tool_calls]
    second = chat(messages=[*HELLO, message, *results], tools=tools)
    assert second.choices[0].message.content == "Rain."
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens


def test_a_random_model_fills_a_chat_schema(chat, rig):
    assert isinstance(
        chat(messages=HELLO, response_format=Ticket, reasoning_effort="none", max_tokens=200).choices[0].message.parsed,
        Ticket,
    )


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "function": {"name": "file"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [{"function": {"name": "file"}}]}},
    ],
)
def test_a_random_model_calls_the_tool_that_it_must(client, rig, choice):
    tools = [{"type": "function", "function": FUNCTION}, openai.pydantic_function_tool(Ticket, name="file")]
    completion = client.chat.completions.parse(
        model="any",
        messages=HELLO,
        tools=tools,
        tool_choice=choice,
        parallel_tool_calls=False,
        reasoning_effort="none",
        max_tokens=200,
    )
    [call] = completion.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Ticket)


def test_choices_are_those_of_consecutive_seeds(client, rig):
    def texts(**fields):
        asked = {"model": "any", "messages": HELLO, "max_completion_tokens": 8, "temperature": 1, **ENDLESS, **fields}
        completion = client.chat.completions.create(**asked)
        return [choice.message.content for choice in completion.choices], completion.usage

    (together, usage), alone = texts(n=3, seed=5), [texts(seed=seed) for seed in (5, 6, 7)]
    assert together == [text for [text], _ in alone]
    assert len(set(together)) == 3
    assert (usage.prompt_tokens, usage.completion_tokens) == (alone[0][1].prompt_tokens, 24)


def test_chat_logprobs_spell_the_text_without_the_end_token(rig, chat):
    rig.say("Yes")
    entries = chat(messages=HELLO, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [(entry.token, entry.bytes) for entry in entries] == [("Y", [89]), ("e", [101]), ("s", [115])]
    assert [round(top.logprob) for top in entries[0].top_logprobs] == [0, -50]


def test_the_bytes_of_logprobs_join_to_the_text_where_a_token_is_part_of_a_character(rig, chat, respond):
    rig.say(text := "é \ufffd🦉")
    [part] = respond(input="Hello", top_logprobs=1).output[0].content
    for entries in (chat(messages=HELLO, logprobs=True, top_logprobs=1).choices[0].logprobs.content, part.logprobs):
        assert bytes(byte for entry in entries for byte in entry.bytes) == text.encode()
        assert [entry.top_logprobs[0].bytes for entry in entries] == [entry.bytes for entry in entries]


def test_a_prediction_is_drafted_and_leaves_the_answer_alone(rig, client):
    rig.say("The quick brown fox jumps")
    asked = {"model": "any", "messages": HELLO, "extra_body": {"draft_tokens": 8}}
    assert client.chat.completions.create(**asked).edgespec["accepted"] < 3
    rig.say(text := "Pack my bag with dozens")  # n-grams would draft the first reply again
    completion = client.chat.completions.create(**asked, prediction={"type": "content", "content": text})
    assert completion.choices[0].message.content == text
    assert completion.usage.completion_tokens_details.accepted_prediction_tokens > len(text) / 2


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_take_several_prompts_of_text_or_ids(client, rig):
    asked = {"model": "any", "prompt": ["Once", [79, 110, 99, 101]], "logprobs": 1, **ENDLESS}
    whole = client.completions.create(**asked)
    expected = rig.submit({"prompt": "Once", "max_tokens": 16, **ENDLESS}, raw=True).result()
    assert [(choice.text, choice.finish_reason) for choice in whole.choices] == [(expected.text, "length")] * 2
    assert (whole.usage.prompt_tokens, len(whole.choices[0].logprobs.token_logprobs)) == (8, 16)
    pieces = [choice for chunk in client.completions.create(**asked, stream=True) for choice in chunk.choices]
    assert "".join(piece.text for piece in pieces if piece.index == 1) == expected.text


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_echo_and_fill_a_gap(client, rig):
    rig.say("b")
    assert client.completions.create(model="any", prompt="a", echo=True).choices[0].text == "ab"
    assert client.completions.create(model="any", prompt="a", suffix="c").choices[0].text == "b"
    assert rig.submitted[-1]["prompt"] == "<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>"


def test_a_response_makes_a_tool_round_trip_from_its_cache(rig, respond):
    tools = [{"type": "function", **FUNCTION}]
    rig.say(TWO_CALLS)
    first = respond(input=HELLO, tools=tools, store=False)
    thinking, _, *calls = first.output
    assert (thinking.content[0].text, first.output_text) == ("Two cities.", "I will look.")
    assert [call.parsed_arguments for call in calls] == [{"city": "Oslo"}, {"city": "Köln"}]

    rig.say("Rain.")
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "rain"} for call in calls]
    second = respond(input=[*HELLO, *first.output, *results], tools=tools)
    assert (second.output_text, second.status) == ("Rain.", "completed")
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens


def test_a_random_model_fills_a_response_schema(respond, rig):
    assert isinstance(
        respond(input="Hello", text_format=Ticket, reasoning={"effort": "none"}, max_output_tokens=200).output_parsed,
        Ticket,
    )


def test_a_response_gives_a_summary_and_logprobs_when_asked(rig, respond):
    rig.say("<think>Hm.</think>Yes")
    response = respond(input="Hello", reasoning={"summary": "auto"}, include=["message.output_text.logprobs"])
    assert response.output[0].summary[0].text == "Hm."
    assert [entry.token for entry in response.output[1].content[0].logprobs][-3:] == ["Y", "e", "s"]


def test_codex_tools_come_back_in_their_own_shapes(rig, respond, notices):
    tools = [
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
        },
        {"type": "namespace", "name": "mcp__sky", "description": "Sky", "tools": [{"type": "function", **FUNCTION}]},
        {"type": "web_search"},
    ]
    rig.say(called("patch", input="+ line\n") + called("mcp__sky__weather", city="Oslo"))
    custom, spaced = respond(input="Hello", extra_body={"tools": tools}).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "+ line\n")
    assert (spaced.namespace, spaced.name, json.loads(spaced.arguments)) == ("mcp__sky", "weather", {"city": "Oslo"})
    assert [tool["function"]["name"] for tool in rig.submitted[0]["tools"]] == ["patch", "mcp__sky__weather"]
    assert "web_search" in notices()[0]


def test_a_response_that_is_cut_short_is_incomplete(rig):
    last = rig.answer(RESPONSES, {"input": "Hello", "max_output_tokens": 3, "stream": True, **ENDLESS})[-1]
    assert (last["type"], last["response"]["usage"]["output_tokens"]) == ("response.incomplete", 3)
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}


@pytest.mark.parametrize(
    ("route", "whole", "event", "fields"),
    [
        (CHAT, ChatCompletion, ChatCompletionChunk, {"tools": [{"function": FUNCTION}], "logprobs": True}),
        (COMPLETIONS, Completion, None, {"logprobs": 2}),
        (RESPONSES, Response, ResponseStreamEvent, {"tools": [{"type": "function", **FUNCTION}], "top_logprobs": 1}),
    ],
)
def test_answers_have_every_field_of_the_package_s_types(rig, route, whole, event, fields):
    rig.say(TWO_CALLS)
    body = asking(route, max_tokens=500, **fields)
    assert whole.model_validate(rig.answer(route, body)).edgespec["generated_tokens"] > 100
    if event:
        pydantic.TypeAdapter(list[event]).validate_python(rig.answer(route, body | {"stream": True}))


def test_a_prompt_that_is_too_long_gets_the_error_that_makes_clients_compact(client, rig):
    with pytest.raises(openai.BadRequestError, match="8,192") as refusal:
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": "x" * 9000}], stream=True)
    assert refusal.value.code == "context_length_exceeded"
    *_, last = client.responses.create(model="any", input="x" * 9000, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")
    for message in (refusal.value.body["message"], last.response.error.message):  # LangChain goes by the words
        assert "Input tokens exceed the configured limit" in message and "exceeds the context window" in message


def test_the_loaded_model_is_listed_without_its_path(client):
    assert [(model.id, model.context_length) for model in client.models.list()] == [("tiny-agent", 8192)]
    assert client.models.retrieve("gpt-4o").id == "tiny-agent"
