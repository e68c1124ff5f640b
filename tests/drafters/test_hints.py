"""N-grams that speed up a draft model."""

import pytest

import edgespec
from edgespec.drafters import model
from edgespec.drafters.hints import hint_after
from edgespec.models.runners.fused import FusedRunner
from tests.drafters.test_translated import PROMPT
from tests.models.kernels import needs_kernels
from tests.tiny import END


def test_a_hint_follows_the_longest_match_and_is_shorter_after_a_short_one():
    def hint(text, most=8):
        return bytes(hint_after(list(text.encode()), most)).decode()

    assert hint("red fox ran; box sat; red fox") == " ran"
    assert hint("red fox ran; red fox", most=2) == " r"
    assert hint("a123 a") == "1"
    assert hint("abc") == hint("a") == ""


@needs_kernels  # no other back end takes hints
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "seed": 3}], ids=["greedy", "sampled"])
def test_hints_save_passes_and_change_no_draft(tiny, monkeypatch, sampling):
    run, passes = FusedRunner.run, []
    monkeypatch.setattr(FusedRunner, "run", lambda *arguments: passes.append(1) or run(*arguments))
    session = edgespec.load(tiny(), draft=tiny(), prefix_cache_bytes=0)
    banned = dict.fromkeys(set(range(END + 1)) - set(b"cat"), float("-inf"))  # so that hints are often right

    def drafts():
        passes.clear()
        sequence, found = session.sequence(PROMPT, max_tokens=60, draft_tokens=6, logit_bias=banned, **sampling), []
        while not sequence.finished:
            found.append(sequence.propose())
            sequence.accept(min(sequence.verify(), len(found) % 7))
        return found, len(passes)

    hinted, fewer = drafts()
    monkeypatch.setattr(model, "takes_hints", lambda *_: False)
    plain, more = drafts()
    assert hinted == plain
    assert fewer < 0.9 * more


@needs_kernels
@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.8, "top_k": 3, "seed": 3}, {"min_confidence": 0.03}, {"draft_tokens": 1}],
    ids=["greedy", "sampled", "cut by confidence", "one token"],
)
def test_the_native_loop_writes_the_drafts_that_python_does(tiny, monkeypatch, settings):
    draft, calls = FusedRunner.draft, []
    monkeypatch.setattr(FusedRunner, "draft", lambda *arguments: calls.append(1) or draft(*arguments))
    session = edgespec.load(tiny(), draft=tiny(), prefix_cache_bytes=0)

    def drafts():
        sequence, found = session.sequence(PROMPT, **{"max_tokens": 150, "draft_tokens": 9} | settings), []
        while not sequence.finished:
            found.append(sequence.propose())
            sequence.accept(min(sequence.verify(), len(found) % 7))
        return found

    native = drafts()
    assert len(calls) > 10
    monkeypatch.setattr(model, "_native_rules", lambda *_: None)
    assert native == drafts()
