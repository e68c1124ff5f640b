"""What clients see when memory is short."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgespec.models import memory
from tests.server.rig import CHAT, ENDLESS, MESSAGES, RESPONSES, ROUTES, asking, until

SPARE = 2**19


def allow(rig, spare):
    """The budget is the whole process's, so what other tests left in it goes first."""
    rig.worker.call(lambda: (gc.collect(), memory.evict_all())).result()
    rig.session._engine.scheduler.budget_bytes = budget = rig.session.activity.used_bytes + spare
    return budget


def written(route, events):
    """The text of a stream."""
    if route == RESPONSES:
        return "".join(each["delta"] for each in events if each["type"] == "response.output_text.delta")
    if route == MESSAGES:
        return "".join(each["delta"].get("text", "") for each in events if "delta" in each)
    choices = [choice for each in events for choice in each.get("choices", ())]
    return "".join(choice.get("delta", choice).get("content" if route == CHAT else "text", "") for choice in choices)


def letters(route, **fields):
    bias = dict.fromkeys(map(str, b"abcdefgh"), 100)
    return asking(route, f"Say {route}", stream=True, logit_bias=bias, temperature=1, seed=1, **fields)


def test_streams_that_are_paused_go_on_with_the_same_text(new_rig):
    def stream(route):
        return written(route, rig.answer(route, letters(route, max_tokens=300)))

    rig = new_rig()
    budget, paused = allow(rig, SPARE), []
    rig.puppet.before_pass = lambda: paused.append(rig.session.activity.paused)
    rig.puppet.going.clear()
    with ThreadPoolExecutor(len(ROUTES)) as clients:
        together = clients.map(stream, ROUTES)
        until(lambda: len(rig.submitted) == len(ROUTES))
        rig.puppet.going.set()
    assert max(paused) > 0
    assert list(together) == (alone := list(map(stream, ROUTES))) and {len(text) for text in alone} == {300}
    metrics = rig.metrics()
    assert 0 < metrics["edgespec_memory_used_bytes",] <= metrics["edgespec_memory_budget_bytes",] == budget
    assert metrics["edgespec_paused_sequences",] == 0


@pytest.mark.parametrize("route", ROUTES)
def test_a_sequence_that_cannot_fit_alone_is_told_to_shorten_itself(new_rig, route):
    rig = new_rig()
    allow(rig, SPARE)
    refusal = rig.call(route, asking(route, "word " * 1000, **ENDLESS))
    assert (refusal.status, refusal.headers["x-should-retry"]) == (400, "false")
    events = rig.answer(route, letters(route, max_tokens=5000))
    assert written(route, events)
    for error in (refusal.json["error"], events[-1].get("response", events[-1])["error"]):
        assert "MB more than" in error["message"]
        if route == MESSAGES:
            assert error["type"] == "invalid_request_error" and error["message"].startswith("prompt is too long")
        else:
            assert error["code"] == "context_length_exceeded"
