"""An agent's twenty turns, with the habits of real ones, are read from the cache."""

import json

import pytest

from tests.server.rig import CHAT, MESSAGES, RESPONSES, WEATHER, asking, called, make_agent_model, until

DIALECTS = (CHAT, RESPONSES, MESSAGES)
SYSTEM = "You are an agent. " * 10


def chat_turn(turn, thinking, arguments):
    call = {"id": f"c{turn}", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "assistant", "content": None, "reasoning_content": thinking, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": f"c{turn}", "content": f"rain {turn}"},
    ]


def responses_turn(turn, thinking, arguments):
    reasoning = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thinking}]}
    return [
        *([reasoning] if thinking else []),
        {"type": "function_call", "call_id": f"c{turn}", "name": "weather", "arguments": arguments},
        {"type": "function_call_output", "call_id": f"c{turn}", "output": f"rain {turn}"},
    ]


def messages_turn(turn, thinking, arguments):
    blocks = [{"type": "thinking", "thinking": thinking, "signature": ""}] if thinking else []
    blocks.append({"type": "tool_use", "id": f"c{turn}", "name": "weather", "input": json.loads(arguments)})
    result = {"type": "tool_result", "tool_use_id": f"c{turn}", "content": f"rain {turn}"}
    return [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]


def body_of(route, header, history):
    if route == CHAT:
        tools = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
        return {"messages": [{"role": "system", "content": f"{header}\n{SYSTEM}"}, *history], "tools": tools}
    if route == RESPONSES:
        tools = [{"type": "function", "name": "weather", "parameters": WEATHER}]
        return {"instructions": f"{header}\n{SYSTEM}", "input": history, "tools": tools}
    system = [{"type": "text", "text": text} for text in (header, SYSTEM)]
    tools = [{"name": "weather", "input_schema": WEATHER}]
    return {"system": system, "messages": history, "tools": tools, "thinking": {"type": "adaptive"}}


def request_at(route, turn):
    """A task lasts four turns. Only its own thinking is sent back, and its arguments are spaced anew each time."""
    spell = {CHAT: chat_turn, RESPONSES: responses_turn, MESSAGES: messages_turn}[route]
    history = []
    for earlier in range(turn + 1):
        if earlier % 4 == 0:
            history.append({"role": "user", "content": f"Task {earlier // 4}."})
        if earlier % 3 == 2:
            history.append({"role": "system", "content": f"Reminder {earlier}."})
        if earlier < turn:
            thinking = f"Step {earlier}." if earlier // 4 == turn // 4 else None
            history += spell(earlier, thinking, json.dumps({"city": f"Oslo {earlier}"}, indent=turn % 3 or None))
    return body_of(route, f"x-anthropic-billing-header: cch={turn};", history) | {"max_tokens": 200, "draft_tokens": 64}


def give_up(rig, route, body):
    """A client's time-out, while the model is at work."""
    rig.lines.clear()
    rig.puppet.before_pass = rig.puppet.going.clear
    connection = rig.send(route, body)
    until(lambda: not rig.puppet.going.is_set())
    connection.close()
    until(lambda: any("disconnected" in line for line in rig.lines))
    rig.reset()


def test_every_dialect_makes_the_same_prompt_of_an_agent_s_turn(new_rig, tmp_path):
    """A cache sees only the prompt, so the test below need not pair each kind of cache with each dialect."""
    rig = new_rig(make_agent_model(tmp_path, "llama"))
    for turn in (3, 4, 6):
        brief = {"max_tokens": 1, "max_output_tokens": 1}
        first, *others = (rig.answer(route, request_at(route, turn) | brief)["edgespec"] for route in DIALECTS)
        length = first["prompt_tokens"]
        assert [(each["prompt_tokens"], each["cached_tokens"]) for each in others] == [(length, length - 1)] * 2


@pytest.mark.parametrize(
    ("kind", "route"),
    list(zip(["llama", "gemma3", "lfm2"], DIALECTS, strict=True)),
    ids=["full", "windowed", "recurrent"],
)
def test_an_agent_s_unchanged_prefix_is_cached(new_rig, tmp_path, kind, route):
    rig, prompts = new_rig(make_agent_model(tmp_path, kind)), []
    for turn in range(20):
        body = request_at(route, turn)
        if turn % 7 == 6:
            give_up(rig, route, body)
        rig.say(reply := f"<think>Step {turn}.</think>{called('weather', city=f'Oslo {turn}')}")
        answer = rig.answer(route, body | {"prediction": {"content": reply} if route == CHAT else reply})  # for speed
        assert '"name": "weather"' in json.dumps(answer | {"tools": None})
        prompts.append(answer["edgespec"]["prompt_tokens"])
        cached = answer["edgespec"]["cached_tokens"]
        if turn:
            unchanged = prompts[turn - 1 if turn % 4 else turn - 4]  # a new task drops the last one's thinking
            assert cached >= 0.95 * unchanged, f"turn {turn + 1}"
        if turn % 7 == 6:
            assert cached > prompts[turn - 1], "the retry goes on from where the first try was dropped"
        rig.say("A title")
        rig.answer(route, asking(route, f"Give turn {turn} a title.", max_tokens=1))
