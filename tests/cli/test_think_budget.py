"""`generate` is greedy, and bounds the thinking that could then loop."""

import json

import pytest

from edgespec import import_conversations
from edgespec.cli import thinking
from tests.chat.dialects import Actor, write_dialect

LONG = 40  # tokens of thinking that the model wants


@pytest.fixture
def thoughts(edgespec, tmp_path, monkeypatch, notices):
    """Runs `generate` on a model that thinks unasked, and returns the length of each reply's thinking."""
    monkeypatch.setattr(thinking, "THINK_BUDGET", 8)
    folder = write_dialect(tmp_path / "model", "tagged")

    def run(*arguments, stdin="", opening="<think>"):
        session = Actor(folder, monkeypatch).says(f"{opening}{'a' * LONG}</think>Yes.")
        assert session.thinks
        monkeypatch.setattr("edgespec.load", lambda **options: session)
        result = edgespec("generate", "--json", *arguments, stdin=stdin)
        assert result.status == 0, result.err
        return json.loads(result.out).get("thinking", "").count("a")

    return run


@pytest.mark.parametrize("flags", [(), ("--think",), ("--temp", 0), ("--template-args", '{"enable_thinking": true}')])
def test_greedy_thinking_is_bounded_and_that_is_said(thoughts, notices, flags):
    assert thoughts("Why?", *flags) == 8
    assert notices() == ["Greedy thinking can loop, so it is limited to 8 tokens; --think-budget changes that."]


@pytest.mark.parametrize(("flags", "length"), [(("--temp", 0.7), LONG), (("--think-budget", 20), 20)])
def test_sampling_or_a_budget_of_ones_own_lifts_the_bound(thoughts, notices, flags, length):
    assert thoughts("Why?", *flags) == length and not notices()


@pytest.mark.parametrize(("own", "length"), [({}, 8), ({"temperature": 0.7}, LONG), ({"think_budget": 20}, 20)])
def test_a_request_in_a_file_is_bounded_by_its_own_settings(thoughts, own, length):
    assert thoughts("--input", "-", stdin=json.dumps({"prompt": "Why?"} | own)) == length


def test_the_bound_is_not_saved_as_a_setting_of_the_chat(thoughts, tmp_path):
    assert thoughts("Why?", "--save", "why.edgespec") == 8
    assert import_conversations(tmp_path / "why.edgespec")[0][0].settings.think_budget is None


@pytest.mark.parametrize(("flags", "length"), [((), 8), (("--think-budget", 20), 20)])
def test_a_thought_that_was_cut_short_goes_on_to_the_bound_or_to_the_flags(thoughts, tmp_path, flags, length):
    assert thoughts("Why?", "--max-tokens", 5, "--save", "why.edgespec") == 4
    thoughts("--resume", "why.edgespec", "--max-tokens", 60, "--save", "why.edgespec", *flags, opening="")
    assert import_conversations(tmp_path / "why.edgespec")[0][0].messages[-1].thinking.count("a") == length


def test_a_model_that_does_not_think_is_not_made_to(answer, notices):
    assert "thinking" not in answer("Why?") and not notices()
