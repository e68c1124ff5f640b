"""Thinking survives from one tool call to the next, with clients that send back only its signature."""

import anthropic
import openai
import pytest

from tests.server.rig import CHAT, MESSAGES, WEATHER, asking, called

HELLO = {"role": "user", "content": "Hello"}
REPLY = f"<think>Hm, 🦉.</think>{called('weather', city='Oslo')}"


@pytest.mark.parametrize("streamed", [False, True])
def test_omitted_thinking_is_had_again_from_its_signature_by_another_server(rig, new_rig, streamed):
    fields = {"model": "any", "max_tokens": 200, "tools": [{"name": "weather", "input_schema": WEATHER}]}
    fields["thinking"] = {"type": "adaptive", "display": "omitted"}
    rig.say(REPLY)
    with rig.client(anthropic, "Anthropic") as client:
        if streamed:
            with client.messages.stream(messages=[HELLO], **fields) as stream:
                thinking, call = stream.get_final_message().content
        else:
            thinking, call = client.messages.create(messages=[HELLO], **fields).content
    assert thinking.thinking == ""
    apart = [{"role": "assistant", "content": [block.to_dict()]} for block in (thinking, call)]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "rain"}]}
    restarted = new_rig()
    restarted.answer(MESSAGES, fields | {"messages": [HELLO, *apart, result], "max_tokens": 1})
    assert REPLY in restarted.prompt()


def test_another_server_s_signature_leaves_the_thinking_as_it_is(rig):
    blocks = [{"type": "thinking", "thinking": "Hm.", "signature": "RXFRQg=="}, {"type": "text", "text": "Hi."}]
    rig.answer(MESSAGES, asking(MESSAGES, messages=[HELLO, {"role": "assistant", "content": blocks}, HELLO]))
    assert "<think>Hm.</think>Hi." in rig.prompt()


def test_thinking_is_had_again_from_its_encrypted_content(rig):
    fields = {"model": "any", "store": False, "tools": [{"type": "function", "name": "weather", "parameters": WEATHER}]}
    rig.say(REPLY)
    with rig.client(openai, "OpenAI") as client:
        events = client.responses.create(input=[HELLO], include=["reasoning.encrypted_content"], stream=True, **fields)
        thinking, call = (event.item for event in events if event.type == "response.output_item.done")
        sealed = {"type": "reasoning", "summary": [], "encrypted_content": thinking.encrypted_content}
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
        client.responses.create(input=[HELLO, sealed, call, result], max_output_tokens=1, **fields)
    assert REPLY in rig.prompt()


@pytest.mark.parametrize("think", [None, False])
def test_adaptive_thinking_leaves_the_choice_to_the_server(new_rig, think):
    rig = new_rig(think=think)

    def thinks(**thinking):
        rig.answer(MESSAGES, asking(MESSAGES, thinking=thinking, output_config={"effort": "medium"}))
        return not rig.prompt().endswith("</think>")

    assert [thinks(type="adaptive"), thinks(type="between_tools")] == [think is None] * 2
    assert [thinks(type="enabled", budget_tokens=-1), thinks(type="disabled")] == [True, False]


@pytest.mark.parametrize("think", [None, False])
def test_an_effort_alone_does_not_override_the_server_s_choice_in_messages(new_rig, think):
    rig = new_rig(think=think)
    rig.answer(MESSAGES, asking(MESSAGES, output_config={"effort": "medium"}))
    assert rig.prompt().endswith("</think>") == (think is False)


def test_signed_thinking_is_had_again_when_a_gateway_sends_it_as_chat(rig):
    rig.say("<think>Hm.</think>Hi.")
    body = asking(MESSAGES, max_tokens=50, thinking={"type": "adaptive", "display": "omitted"})
    thinking, text = rig.answer(MESSAGES, body)["content"]
    for reply in ({"content": "Hi.", "thinking_blocks": [thinking]}, {"content": [thinking, text]}):
        rig.answer(CHAT, asking(CHAT, messages=[HELLO, {"role": "assistant", **reply}, HELLO]))
        assert "<think>Hm.</think>Hi." in rig.prompt()
