"""Thinking and tools from the command line."""

import json

import pytest

from tests.chat.dialects import Actor, call_in, write_dialect
from tests.chat.test_tools import ASK, WEATHER
from tests.cli.conftest import assert_refused

CALL = 'weather({"city": "Oslo"})'


@pytest.fixture
def actor(tmp_path, monkeypatch):
    (tmp_path / "tools.json").write_text(json.dumps([WEATHER], indent=1).replace("\n", "\r\n"), encoding="utf-8-sig")
    actor = Actor(write_dialect(tmp_path / "model", "tagged"), monkeypatch)
    for name in ("edgespec.load", "edgespec.chat.pool.load"):
        monkeypatch.setattr(name, lambda *_, **options: actor.session)
    return actor


def test_generate_prints_thinking_aside_and_calls_as_the_answer(edgespec, actor):
    actor.says(f"<think>plan</think>So.{call_in('tagged')}")
    result = edgespec("generate", "Is it wet?", "--tools", "tools.json", "--think")
    assert (result.out, "plan" in result.err) == (f"So.\n{CALL}\n", True)


def test_a_line_of_input_takes_openais_shapes_and_gives_its_id_back(edgespec, actor):
    actor.says(call_in("tagged"))
    called = {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "function": {"name": "weather"}}]}
    messages = [ASK, called, {"role": "tool", "tool_call_id": "a", "content": "Which city?"}]
    line = json.dumps({"id": "t-1", "messages": messages, "response_format": {"type": "text"}})
    result = json.loads(edgespec("generate", "--input", "-", "--tools", "tools.json", "--no-think", stdin=line).out)
    assert (result["id"], result["finish_reason"], len(result["tool_calls"])) == ("t-1", "tool_calls", 1)
    assert actor.prompt.endswith("tool\nWhich city?<|im_end|>\n<|im_start|>assistant\n<think></think>")


def test_the_terminal_chat_shows_calls_and_takes_their_results(edgespec, actor):
    actor.says(call_in("tagged") * 2, "Yes.")
    lines = "/think off", "/result early", "Is it wet?", "/result sleet", "/result hail", "/history"
    result = edgespec("chat", "--tools", "tools.json", stdin="\n".join(lines))
    assert result.out == f"{CALL}\n{CALL}\nYes.\n"
    assert "No call is waiting" in result.err and f"2. assistant\n{CALL}\n{CALL}\n\n3. tool\nsleet" in result.err
    assert actor.prompt.endswith("hail<|im_end|>\n<|im_start|>assistant\n<think></think>")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--tools", "missing.json"), "Cannot read missing.json"),
        (("--tools", "notes.txt"), "notes.txt is not JSON"),
        (("--schema", "notes.txt"), "schema in notes.txt is not JSON"),
        (("--schema", '{"$ref": "#/nowhere"}'), "cannot be enforced"),
        (("--template-args", "[1]"), "template_args must be a JSON object"),
        (("--tool-choice", "required"), "no tools"),
        (("--raw", "--no-think"), "--raw cannot be used with"),
    ],
)
def test_a_bad_flag_is_refused_before_any_model_loads(edgespec, tmp_path, flags, cause):
    (tmp_path / "notes.txt").write_text("Dear diary")
    assert_refused(edgespec("generate", "hi", "-m", "no such model", *flags), cause)
