"""Responses that a later request refers to by id."""

import openai
import pytest

from edgespec.server.dialects import responses_store
from tests.server.rig import WEATHER, called

HELLO = {"role": "user", "content": "Hello"}
TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER}]


@pytest.fixture
def responses(rig):
    with rig.client(openai, "OpenAI", "/v1") as client:
        yield client.responses


def test_a_previous_response_or_references_to_its_items_give_the_whole_conversation(rig, responses):
    rig.say(reply := f"<think>Hm.</think>Wait.{called('weather', city='Oslo')}")
    with responses.stream(model="any", input=[HELLO], tools=TOOLS, instructions="Only now.") as stream:
        first = stream.get_final_response()
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "rain"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    rig.say("Rain.")
    prompts = []
    for fields in (
        {"input": [HELLO, *first.output, result]},
        {"input": [HELLO, *references, result]},
        {"input": [result], "previous_response_id": first.id},
    ):
        second = responses.create(model="any", tools=TOOLS, **fields)
        prompts.append(rig.prompt())
    assert prompts == [prompts[0]] * 3 and reply in prompts[0]
    assert (second.previous_response_id, responses.retrieve(second.id).output_text) == (first.id, "Rain.")

    responses.delete(first.id)
    responses.create(model="any", tools=TOOLS, input="And?", previous_response_id=second.id)
    assert rig.prompt().startswith(prompts[0] + "Rain.")
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)


@pytest.mark.parametrize(("cap", "value"), [("MOST_RESPONSES", 1), ("MOST_BYTES", 15_000), (None, None)])
def test_a_response_that_has_gone_or_was_never_stored_gets_the_api_s_own_error(rig, responses, monkeypatch, cap, value):
    if cap:
        monkeypatch.setattr(responses_store, cap, value)
    rig.say("Hi.")
    fields = {"model": "any", "input": "Hello", "metadata": {"a": "b" * 8000}}
    gone, kept = responses.create(store=bool(cap), **fields), responses.create(**fields)
    with pytest.raises(openai.BadRequestError) as refusal:
        responses.create(previous_response_id=gone.id, **fields)
    assert (refusal.value.code, refusal.value.param) == ("previous_response_not_found", "previous_response_id")
    with pytest.raises(openai.NotFoundError, match=f"Item with id '{gone.output[0].id}' not found"):
        responses.create(model="any", input=[{"id": gone.output[0].id}, HELLO])
    assert responses.create(previous_response_id=kept.id, **fields).output_text == "Hi."


def test_an_id_that_a_client_chose_cannot_be_looked_up_by_another(responses):
    responses.create(model="any", input=[HELLO | {"id": "msg_1"}], max_output_tokens=1)
    with pytest.raises(openai.NotFoundError):
        responses.create(model="any", input=[{"type": "item_reference", "id": "msg_1"}])


def test_a_response_that_is_over_the_cap_by_itself_takes_no_other_with_it(responses, monkeypatch):
    monkeypatch.setattr(responses_store, "MOST_BYTES", 15_000)
    fields = {"model": "any", "input": "Hello", "max_output_tokens": 1}
    small, large = responses.create(**fields), responses.create(metadata={"a": "b" * 20_000}, **fields)
    assert responses.retrieve(small.id).id == small.id
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(large.id)
