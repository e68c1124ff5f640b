import mlx.core as mx
import numpy as np
import pytest

from edgespec.errors import InputError, UsageError
from edgespec.mlx_kernels import NOT_FINITE, Claim, RowSettings, Samples, probes_for, sample, verify
from tests.mlx_kernels import reference


def judge(backend, draft, temperature=0.0, top_p=1.0, accept_all=False, reject_all=False, broken_row=None, **claim):
    """Verify a draft against a target whose best token in row j is j + 1, and whose second-best is j + 2."""
    rows = np.arange(len(draft) + 1)
    logits = np.zeros((len(rows), 70), np.float32)
    logits[rows, rows + 1], logits[rows, rows + 2] = 21, 20
    if broken_row is not None:
        logits[broken_row, 0] = np.nan
    drafts, claims = mx.array(draft, mx.int32), [Claim(len(draft), **claim)]
    settings = [RowSettings(temperature, top_p=top_p, position=row) for row in range(len(rows))]
    samples = sample(mx.array(logits), settings, probes=probes_for(drafts, claims), backend=backend)
    return verify(drafts, samples, claims, accept_all=accept_all, reject_all=reject_all, backend=backend).read()[0]


@pytest.mark.parametrize("length", [0, 1, 6, 7, 8, 9, 64])
def test_a_right_draft_is_emitted_whole_with_one_more_token(backend, length):
    assert judge(backend, list(range(1, length + 1))) == (list(range(1, length + 2)), length, False)


def test_the_first_wrong_token_is_replaced(backend):
    assert judge(backend, [1, 9, 3]) == ([1, 2], 1, False)


def test_greedy_takes_the_argmax_at_any_temperature(backend):
    assert judge(backend, [1, 2, 3], temperature=50, strategy="GREEDY") == ([1, 2, 3, 4], 3, False)
    assert judge(backend, [1, 2, 3], temperature=50).accepted < 3


def test_topp_takes_any_candidate(backend):
    assert judge(backend, [2, 2, 4, 9], 1, 0.9, strategy="TopP").tokens[:3] == [2, 2, 4]
    assert judge(backend, [2, 2, 4, 9], 1, 0.9, strategy="topp").accepted == 3


@pytest.mark.parametrize(
    ("draft", "claim", "expected"),
    [
        ([2, 2, 3], {}, ([2, 2, 3, 4], 3, False)),
        ([2, 2], {}, ([1], 0, False)),
        ([2, 2], {"window": 1}, ([2, 2, 3], 2, False)),
        ([2, 2, 4], {}, ([1], 0, False)),
        ([3, 2, 3], {}, ([1], 0, False)),
        ([2, 2, 3, 5, 5, 6], {}, ([2, 2, 3, 5, 5, 6, 7], 6, False)),
        ([2, 2, 3, 4], {"end_tokens": {3}}, ([2, 2, 3], 3, True)),
        ([2, 2, 3], {"budget": 2}, ([2, 2], 2, True)),
    ],
)
def test_topp_takes_a_second_best_token_that_a_whole_window_confirms(backend, draft, claim, expected):
    assert judge(backend, draft, 1, 0.5, strategy="topp", **claim) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"end_tokens": (9, 2)}, ([1, 2], 2, True)),
        ({"end_tokens": (4,)}, ([1, 2, 3, 4], 3, True)),
        ({"budget": 2}, ([1, 2], 2, True)),
        ({"budget": 4}, ([1, 2, 3, 4], 3, True)),
        ({"budget": 2**40}, ([1, 2, 3, 4], 3, False)),
        ({"budget": 0}, ([], 0, True)),
        ({"paused": True}, ([], 0, False)),
        ({"prefill": True}, ([1], 0, False)),
        ({"reject_all": True, "accept_all": True}, ([1], 0, False)),
        ({"broken_row": 1}, ([1, NOT_FINITE], 1, True)),
        ({"broken_row": 1, "accept_all": True}, ([1, NOT_FINITE], 1, True)),
        ({"broken_row": 2, "budget": 2}, ([1, 2], 2, True)),
    ],
    ids=str,
)
def test_emission_stops_where_the_rules_say(backend, options, expected):
    assert judge(backend, [1, 2, 3], **options) == expected


def test_accept_all_takes_a_wrong_draft(backend):
    assert judge(backend, [9, 9], accept_all=True) == ([9, 9, 3], 2, False)


def test_random_ragged_batches_follow_the_rules(backend):
    random = np.random.default_rng(0)
    for index in range(40):
        claims = [
            Claim(
                int(random.integers(13)),
                str(random.choice(["greedy", "target_match", "topp"])),
                int(random.integers(4)),
                int(random.integers(20)),
                [2, 7, 8][: random.integers(4)],
                *(random.random(2) < 0.1).tolist(),
            )
            for _ in range([1, 2, 33, 64][index % 4])
        ]
        drafts = [random.choice(3, claim.length, p=[0.85, 0.1, 0.05]).tolist() for claim in claims]
        rows = [random.choice([0, 1, 2, -1], (c.length + 1, 4), p=[0.85, 0.1, 0.03, 0.02]) for c in claims]
        for own in rows:
            own[:, 3] = random.random(len(own)) < 0.6
        flags = {"accept_all": index % 5 == 0, "reject_all": index % 7 == 0}

        tokens, best, second, probed = mx.array(np.concatenate(rows).T, mx.int32)
        samples = Samples(tokens, best, mx.ones(tokens.shape), second, probed)
        verdicts = verify(mx.array(np.concatenate(drafts), mx.int32), samples, claims, backend=backend, **flags)
        expected = [reference.verdict(*case, **flags) for case in zip(claims, drafts, rows, strict=True)]
        assert verdicts.read() == expected
        room = max(claim.length for claim in claims) + 1
        assert verdicts.tokens.tolist() == [(emitted + [0] * room)[:room] for emitted, _, _ in expected]
        figures = zip(verdicts.counts.tolist(), verdicts.accepted.tolist(), verdicts.ended.tolist(), strict=True)
        assert list(figures) == [(len(emitted), accepted, ended) for emitted, accepted, ended in expected]


def test_each_row_probes_the_draft_token_that_it_judges():
    drafts = mx.array([5, 6, 7])
    assert probes_for(drafts, [Claim(2), Claim(0), Claim(1, "topp")]).tolist() == [5, 6, -1, -1, 7, -1]
    assert probes_for(drafts, [Claim(3)]) is None


def test_arguments_that_do_not_fit_are_refused():
    drafts, samples = mx.array([1]), sample(mx.zeros((2, 4)), [RowSettings()] * 2)
    with pytest.raises(InputError, match="drafts must be of shape"):
        verify(drafts, samples, [Claim(2)])
    with pytest.raises(InputError, match="samples must be of shape"):
        verify(drafts, samples, [Claim(1), Claim(0)])
    with pytest.raises(InputError, match="at least one claim"):
        verify(drafts, samples, [])
    with pytest.raises(UsageError, match="probes_for"):
        verify(drafts, samples, [Claim(1, "topp")])
    with pytest.raises(InputError, match=r"strategy .* not 'best'"):
        Claim(1, "best")
    with pytest.raises(InputError, match=r"length .* 64, not 65"):
        Claim(65)
