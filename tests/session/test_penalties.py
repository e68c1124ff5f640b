import math
from types import SimpleNamespace

import hypothesis
import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, strategies as st

from edgespec.errors import InputError
from edgespec.models.prompt import Prompt
from edgespec.session.request import Request
from edgespec.session.sampler import Sampler
from edgespec.session.settings import Settings

WIDTH, END_TOKENS = 6, {4, 5}
token = st.integers(0, WIDTH - 1)
tokens = st.lists(token, max_size=8)
any_settings = st.builds(
    Settings,
    repetition_penalty=st.sampled_from([1, 0.5, 1.3]),
    presence_penalty=st.sampled_from([0, 0.7]),
    frequency_penalty=st.sampled_from([0, -0.3]),
    penalty_window=st.none() | st.integers(1, 12),
    no_repeat_ngram=st.integers(0, 4),
    min_tokens=st.integers(0, 12),
    logit_bias=st.dictionaries(token, st.sampled_from([-math.inf, -2.0, 3.0]), max_size=2),
)


def by_the_rules(settings, prompt, reply, token, logit):
    history = prompt + reply
    size, window = settings.no_repeat_ngram, settings.penalty_window or len(history) + 1
    ngrams = [history[i : i + size] for i in range(len(history) - size + 1)]
    if (size and [*history, token][-size:] in ngrams) or (token in END_TOKENS and len(reply) < settings.min_tokens):
        return -math.inf
    logit += settings.logit_bias.get(token, 0)
    if token in history[-window:]:
        logit = logit / settings.repetition_penalty if logit > 0 else logit * settings.repetition_penalty
    count = reply[-window:].count(token)
    return logit - settings.presence_penalty * bool(count) - settings.frequency_penalty * count


MODEL = SimpleNamespace(tokenizer=SimpleNamespace(end_tokens=END_TOKENS), width=WIDTH, context_length=99)


def after(settings, prompt, reply):
    """A fork of a sampler that has gone past the reply and back, and whose parent then went on."""
    sampler = Sampler(MODEL, Request(prompt=Prompt.of(prompt + reply[:2]), settings=settings, begun=len(reply[:2])))
    sampler.advance([*reply[2:], 1, 2, 1, 2])
    sampler.rewind(len(reply[2:]))
    fork = sampler.fork()
    sampler.advance([3, 3])
    return fork


@hypothesis.settings(max_examples=200)
@given(
    st.sampled_from([range(WIDTH), range(WIDTH - 2), range(WIDTH + 2), [5, 0, 7, 3]]),
    any_settings,
    tokens,
    tokens,
    tokens,
    st.data(),
)
def test_each_row_sees_the_history_and_its_part_of_the_draft(ids, settings, prompt, reply, draft, data):
    first = data.draw(st.integers(0, len(draft)))
    count = data.draw(st.integers(1, len(draft) + 1 - first))
    logits = mx.sin(mx.arange(count * len(ids))).reshape(count, -1) * 3
    mapping = None if isinstance(ids, range) else data.draw(st.sampled_from([mx.array, np.array]))(ids)
    penalties = after(settings, prompt, reply)
    penalties.adjust(logits, mx.zeros(len(draft), mx.int32), first, mapping)  # a rejected draft leaves no trace

    adjusted = penalties.adjust(logits, mx.array(draft, mx.int32), first, mapping)
    for row, (given_row, got) in enumerate(zip(logits.tolist(), adjusted.tolist(), strict=True)):
        seen = reply + draft[: first + row]
        expected = [by_the_rules(settings, prompt, seen, *pair) for pair in zip(ids, given_row, strict=True)]
        assert got == pytest.approx(expected, abs=1e-5)
        alone = after(settings, prompt, seen).adjust(logits[row : row + 1], mx.array([], mx.int32), 0, mapping)
        assert alone.tolist() == [got]


@given(any_settings, tokens, tokens, tokens)
def test_a_known_draft_is_cut_at_its_first_banned_token(settings, prompt, reply, draft):
    bans = [by_the_rules(settings, prompt, reply + draft[:i], token, 0) == -math.inf for i, token in enumerate(draft)]
    assert after(settings, prompt, reply).allowed(draft) == [*bans, True].index(True)


@given(st.sampled_from([None, 0.9, 0.2]), st.none() | token, tokens, tokens, tokens, st.data())
def test_top_p_decays_alike_in_whichever_round_a_token_falls(start, reset, prompt, reply, draft, data):
    settings = Settings(top_p=start, top_p_decay=0.83, top_p_floor=0.3, top_p_reset=reset)
    expected = [start or 1]
    for token in reply + draft:
        expected.append(expected[0] if token == reset else max(expected[-1] * 0.83, 0.3))
    first = data.draw(st.integers(0, len(draft)))
    got = after(settings, prompt, reply).top_p(mx.array(draft, mx.int32), first, len(draft) + 1 - first).tolist()
    assert got == pytest.approx(expected[len(reply) + first :])
    plain = [after(settings, prompt, reply + draft[:i]) for i in range(first, len(draft) + 1)]
    assert got == [penalties.top_p(mx.array([], mx.int32), 0, 1).item() for penalties in plain]


@pytest.mark.parametrize("settings", [Settings(), Settings(temperature=0, top_p_decay=0.5), Settings(penalty_window=3)])
def test_settings_that_need_no_history_leave_the_logits_alone(settings):
    penalties, logits, draft = after(settings, [1, 2], [3]), mx.ones((1, WIDTH)), mx.array([], mx.int32)
    assert not penalties.active
    assert penalties.adjust(logits, draft, 0) is logits and penalties.top_p(draft, 0, 1) is None


@pytest.mark.parametrize("factor", [1e-300, 1e300])
def test_extreme_settings_give_no_nan_or_infinity(factor):
    settings = Settings(repetition_penalty=factor, frequency_penalty=-1e300, logit_bias={0: 1e300, 1: -1e300})
    adjusted = after(settings, [0], [0, 1, 2, 2]).adjust(mx.ones((1, WIDTH)), mx.array([], mx.int32), 0)
    assert np.isfinite(np.array(adjusted)).all()


@pytest.mark.parametrize("settings", [Settings(logit_bias={WIDTH: 1}), Settings(top_p_reset=WIDTH)])
def test_a_token_that_the_model_lacks_is_refused(settings):
    with pytest.raises(InputError, match="token 6, but this model's ids end at 5"):
        Request(prompt=Prompt.of([1]), settings=settings).checked(MODEL)
