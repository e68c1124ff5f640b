"""Trained drafters are ordinary members of the one decoding loop."""

import math

import pytest

from tests.oracle.harness import PROMPT, each_case

pytestmark = pytest.mark.oracle

DRAFT = {"draft_tokens": 3}


def next_draft(sequence):
    draft = list(sequence.propose())
    sequence.verify()
    sequence.accept()
    return draft


def fresh_draft(session, tokens, **settings):
    return next_draft(session.sequence(list(tokens), **DRAFT, **settings))


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.6, "top_p": 0.95, "seed": 3}], ids=["greedy", "sampled"])
@each_case("drafts")
def test_the_tokens_are_those_of_the_plain_run(case, settings, tmp_path):
    def replies(**drafting):
        sequences = [session.sequence(text[:PROMPT], max_tokens=30, **settings, **drafting) for text in case.texts]
        while not all(sequence.finished for sequence in sequences):
            session.advance(sequences)
        return [sequence.reply for sequence in sequences]

    with case.load(tmp_path) as session:
        drafted = replies(**DRAFT)
        session.set_draft("none")
        plain = replies()
    assert [reply.tokens for reply in drafted] == [reply.tokens for reply in plain]
    assert sum(reply.stats.accepted for reply in drafted) > 0


@each_case("drafts", one_target=True)
def test_drafts_depend_on_the_tokens_and_not_on_how_they_were_reached(case, tmp_path):
    text, other = case.texts
    with case.load(tmp_path) as session:
        sequence = session.sequence(text[: PROMPT + 1], **DRAFT)
        next_draft(sequence)
        checkpoint, tokens = sequence.checkpoint(), list(sequence.tokens)
        twin = sequence.fork()
        expected = fresh_draft(session, tokens)
        assert expected

        for _ in range(3):
            next_draft(sequence)
        sequence.restore(checkpoint)
        assert next_draft(sequence) == expected, "after a checkpoint"

        edited = text[:3] + other[:20]
        sequence.restart(edited, **DRAFT)
        assert next_draft(sequence) == fresh_draft(session, edited), "after an edit"
        assert next_draft(twin) == expected, "in a fork whose parent went elsewhere"

        sequence.restart(edited[3:], **DRAFT)
        assert next_draft(sequence) == fresh_draft(session, edited[3:]), "after old context is dropped"


@each_case("drafts", one_target=True)
def test_drafts_obey_bans_the_confidence_cut_off_and_the_seed(case, tmp_path):
    prompt = case.texts[0][:3]  # the drafter has not learnt what follows, so it is unsure
    with case.load(tmp_path) as session:
        best = fresh_draft(session, prompt)
        assert best[0] not in fresh_draft(session, prompt, logit_bias={best[0]: -math.inf})
        assert len(fresh_draft(session, prompt, min_confidence=1.0)) < len(best)
        drawn = [fresh_draft(session, prompt, temperature=20, seed=seed) for seed in (1, 1, 2, 3)]
    assert drawn[0] == drawn[1]
    assert len({tuple(draft) for draft in drawn}) > 1


@each_case("drafts", one_target=True)
def test_a_drafter_quantized_while_loading_is_still_accepted(case, tmp_path):
    with case.load(tmp_path, draft_bits=8) as session:
        assert session.sequence(case.texts[0][:PROMPT], max_tokens=30, **DRAFT).run().stats.acceptance > 0.6


@each_case("drafts", one_target=True)
def test_it_takes_turns_with_ngrams(case, tmp_path):
    text = case.texts[0]
    prompt = text[:20] + text[:10]  # the repeat makes the n-gram drafter sure of itself, at first
    with case.load(tmp_path, "ngram") as session:
        reply = session.sequence(prompt, max_tokens=30, min_tokens=30, **DRAFT).run()
        plain = session.sequence(prompt, max_tokens=30, min_tokens=30, draft_tokens=0).run()
        assert [reply.stats.drafters[name].drafted > 0 for name in session.drafters] == [True, True]
    assert reply.tokens == plain.tokens
