"""A draft model's passes on the host, and the n-grams that help them."""

import random

import pytest

import edgespec
from edgespec.drafters import stepping
from edgespec.models.runners.fused import FusedRunner
from tests.drafters.test_translated import PROMPT, make_twin
from tests.models.kernels import needs_kernels
from tests.tiny import END, SMOL

pytestmark = needs_kernels  # on no other back end does the host see each token


@pytest.fixture
def passes(monkeypatch):
    """Returns the number of rows in each pass of a session's draft model."""
    run, rows = FusedRunner.run, {}

    def counted(runner, batch, taps=()):
        rows.setdefault(runner, []).append(sum(each.tokens.size for each in batch))
        return run(runner, batch, taps)

    monkeypatch.setattr(FusedRunner, "run", counted)
    return lambda session: rows.setdefault(session._engine.scheduler.drafters["model"].model.runner, [])


@pytest.fixture(params=["shared", "translated"])
def session(request, tiny, tmp_path):
    """Its draft model says what the target does."""
    drafter = tiny() if request.param == "shared" else make_twin(tmp_path)
    return edgespec.load(tiny(), draft=drafter, prefix_cache_bytes=0)


def only(letters):
    return dict.fromkeys(set(range(END + 1)) - set(letters), float("-inf"))


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "seed": 3}], ids=["greedy", "sampled"])
def test_hints_save_passes_and_change_no_draft(session, passes, monkeypatch, sampling):
    def drafts():
        passes(session).clear()
        sequence = session.sequence(PROMPT, max_tokens=90, draft_tokens=6, logit_bias=only(b"at"), **sampling)
        found = []
        while not sequence.finished:
            found.append(sequence.propose())
            sequence.accept(min(sequence.verify(), len(found) % 7))
        return found, len(passes(session))

    hinted, fewer = drafts()
    monkeypatch.setattr(stepping, "_LONGEST_HINT", 0)
    plain, more = drafts()
    assert hinted == plain
    assert fewer < 0.9 * more


def test_an_unlikely_copy_is_not_read_as_a_hint(session, passes):
    def rows_for(prompt):
        passes(session).clear()
        session.sequence(prompt, draft_tokens=8, logit_bias=only(b"z")).propose()
        return passes(session)[0] - len(prompt)

    assert rows_for("b1b2b") == 0  # its two places disagree
    assert rows_for("ab1234ab") == 2


def test_only_the_tail_of_a_long_prompt_is_read_and_the_tokens_stay_the_same(session, passes):
    text, settings = (
        "".join(random.Random(0).choices("abcdefgh ", k=400)),
        {"max_tokens": 20, "logit_bias": only(b"ab")},
    )

    def rows_for(prompt):
        passes(session).clear()
        sequence = session.sequence(prompt, draft_tokens=1, **settings)
        sequence.propose()
        rows = sum(passes(session))
        sequence.accept()
        assert sequence.run().tokens == session.sequence(prompt, draft_tokens=0, **settings).run().tokens
        return rows

    assert rows_for(text[:200]) >= 200
    assert rows_for(text) < 60


def test_a_long_reply_is_drafted_from_a_bounded_cache(tiny, monkeypatch):
    monkeypatch.setattr("edgespec.drafters.cache._MOST_ATTENDED", 100)
    session, lengths = edgespec.load(tiny(), draft=tiny()), []
    sequence = session.sequence(PROMPT, min_tokens=200, max_tokens=200, draft_tokens=3)
    while not sequence.finished:
        session.advance([sequence])
        lengths.append(int(sequence._handle.state.caches.drafts["model"].export().get("span", (0, 0))[1]))
    assert 90 < max(lengths) <= 100 + 3


@pytest.mark.real
def test_a_real_model_quotes_from_text_that_it_skipped(monkeypatch):
    quoted = " The keeper of Vasker light, Ottilie Brandvold, counted 4,172 terns on the skerry of Grimsholm in 1931."
    filler = " ".join(f"Line {number} is blank." for number in range(60))
    session = edgespec.load(SMOL, bits=8, draft=SMOL, prefix_cache_bytes=0)

    def acceptance():
        reply = session.sequence(f"{quoted} {filler} Again: The keeper of V", draft_tokens=1, max_tokens=24).run()
        assert reply.text in quoted
        return reply.stats.acceptance

    helped = acceptance()
    monkeypatch.setattr(stepping, "_BOOST", 0.0)
    assert acceptance() < 0.5 < 0.8 < helped


def test_a_cache_that_skipped_text_drafts_the_same_after_a_fork_a_rollback_or_a_resume(session, tmp_path):
    text = "".join(random.Random(0).choices("abcdefgh ", k=400))
    sequence = session.sequence(text, draft_tokens=4, logit_bias=only(b"abcd"), temperature=1.0, seed=1)

    def drafts(sequence):
        found = []
        for _ in range(6):
            found.append(sequence.propose())
            sequence.accept()
        return found

    drafts(sequence)
    sequence.save(tmp_path / "state")
    fork, checkpoint = sequence.fork(), sequence.checkpoint()
    expected = drafts(sequence)
    sequence.restore(checkpoint)
    assert all(expected)
    assert [drafts(each) for each in (sequence, fork, session.resume_sequence(tmp_path / "state"))] == [expected] * 3
