import math
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from edgespec.errors import EdgespecError, InputError
from edgespec.mlx_kernels import NO_TOKEN, NOT_FINITE, RowSettings, check_token, logprobs, sample
from edgespec.mlx_kernels.backend import native, native_problem
from tests.mlx_kernels import reference

DTYPES = [mx.float32, mx.float16, mx.bfloat16]
FILTERS = {
    "greedy": RowSettings(),
    "temperature": RowSettings(0.7),
    "top-k": RowSettings(1.3, top_k=5),
    "top-p": RowSettings(1.0, top_p=0.8),
    "min-p": RowSettings(1.5, min_p=0.2),
    "all": RowSettings(0.9, top_k=50, top_p=0.9, min_p=0.02),
    "wide": RowSettings(2.0, top_k=3000, top_p=0.95),
}
ROUNDING = 2e-5


def random_row(random, width):
    """Smooth or full of ties and signed zeros, peaked or flat, and masked in part, hardly or almost wholly."""
    row = random.normal(random.choice([0, -30, 15]), random.choice([0.01, 1, 4]), width)
    if random.random() < 0.5:
        row = np.round(row)
    masked = random.random(width) < random.choice([0, 0.3, 0.99])
    masked[random.integers(width)] = False
    return np.where(masked, -np.inf, row)


def random_settings(random):
    options = [[0, 0.05, 0.7, 1, 1, 5], [0, 0, 0, 1, 2, 40, 257, 10**12], [1, 1, 0, 1e-9, 0.5, 0.9, 0.999], [0, 0, 0.1]]
    filters = [values[random.integers(len(values))] for values in options]
    return RowSettings(*filters, int(random.integers(2**64, dtype=np.uint64)), int(random.integers(2**20)))


def as_float64(logits):
    return np.array(logits.astype(mx.float32), np.float64)


def assert_follows_the_rules(logits, rows, backend, vocabulary=None, ids=None):
    """Only the edge of top-p or min-p may differ from the reference, and only by rounding."""
    names = np.arange(logits.shape[1]) if ids is None else ids
    values = np.where(names < (vocabulary or math.inf), as_float64(logits), -np.inf)
    probes = [names[np.argsort(-row, kind="stable")[min(i % 4, len(row) - 1)]] for i, row in enumerate(values)]
    options = {"vocabulary": vocabulary, "ids": None if ids is None else mx.array(ids), "backend": backend}
    samples = sample(logits, rows, probes=mx.array(np.array(probes)), candidates=True, **options)

    for row, settings, probe, *got in zip(values, rows, probes, *map(np.array, samples), strict=True):
        token, best, confidence, second, probed, mask = got
        order = reference.ranking(row)
        if not len(order):
            assert (token, best, second, probed, mask.any()) == (NO_TOKEN, NO_TOKEN, NO_TOKEN, 0, False)
            continue
        kept = order[: mask.sum()]
        fewest, most = (len(reference.candidates(row, settings, slack)) for slack in (-ROUNDING, ROUNDING))
        assert mask[kept].all() and fewest <= len(kept) <= most, settings
        scores = row[kept] / (settings.temperature or 1) + reference.noise(
            settings.seed, settings.position, names[kept]
        )
        drawn = kept[scores.argmax()]
        chances = (
            reference.softmax(row) if reference.is_greedy(settings) else reference.distribution(row, settings, kept)
        )
        assert (token, best) == (names[drawn], names[order[0]]), settings
        assert second == (names[order[1]] if len(order) > 1 else NO_TOKEN)
        assert probed == (probe in names[kept])
        assert confidence == pytest.approx(chances[drawn], rel=1e-3), settings


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_batches_follow_the_rules(backend, dtype):
    random = np.random.default_rng(DTYPES.index(dtype))
    for width in (2, 31, 64, 65, 256, 257, 1000, 5000):
        logits = mx.array(np.stack([random_row(random, width) for _ in range(8)]), dtype)
        rows = [random_settings(random) for _ in range(8)]
        assert_follows_the_rules(logits, rows, backend, vocabulary=int(random.integers(1, 2 * width)))


@pytest.mark.parametrize(
    ("width", "dtype"), [(1, mx.float32), (33, mx.float16), (49_152, mx.float32), (248_320, mx.bfloat16)]
)
def test_every_filter_follows_the_rules_at_real_widths(backend, width, dtype):
    random = np.random.default_rng(width)
    values = np.stack([*random.normal(0, 3, (len(FILTERS), width)), np.full(width, -np.inf)])
    values[:, 1::7] = -np.inf
    assert_follows_the_rules(mx.array(values, dtype), [*FILTERS.values(), FILTERS["all"]], backend)


@pytest.mark.parametrize("width", [1, 7, 300])
def test_a_row_alone_follows_the_rules(backend, width):
    random = np.random.default_rng(width)
    for settings in FILTERS.values():
        assert_follows_the_rules(mx.array(random_row(random, width), mx.float32)[None], [settings], backend)


@pytest.mark.skipif(bool(native_problem()), reason="the native kernels are not built")
def test_every_instruction_set_follows_the_rules():
    random = np.random.default_rng(0)
    for name in native().supported_isas():  # the last is the default
        native().use_isa(name)
        for dtype in DTYPES:
            logits = mx.array(np.stack([random_row(random, 1003) for _ in FILTERS]), dtype)
            assert_follows_the_rules(logits, list(FILTERS.values()), "cpu")


def test_mapped_columns_draw_with_the_noise_of_their_ids(backend):
    random = np.random.default_rng(0)
    logits = mx.array(random.normal(0, 2, (8, 100)), mx.float32)
    ids = random.choice(200_000, 100, replace=False)
    assert_follows_the_rules(logits, [random_settings(random) for _ in range(8)], backend, 150_000, ids)


def test_seeded_tokens_never_change(backend):
    rows = [RowSettings(1, seed=seed, position=at) for seed in (0, 1, 2**32, 2**64 - 1) for at in (0, 2**20)]
    tokens = sample(mx.zeros((8, 1000)), rows, backend=backend).tokens.tolist()
    assert tokens == [reference.noise(row.seed, row.position, range(1000)).argmax() for row in rows]
    assert tokens == [15, 352, 248, 575, 542, 78, 524, 115]


def test_top_p_is_exact_on_a_flat_row(backend):
    rows = [RowSettings(1, top_p=0.5), RowSettings(1, top_k=100_000, top_p=0.25), RowSettings(1, top_p=0.500_001)]
    kept = np.array(sample(mx.zeros((3, 151_936)), rows, candidates=True, backend=backend).candidates)
    assert (kept == (np.arange(151_936) < np.array([[75_968], [25_000], [75_969]]))).all()


def test_top_p_does_not_drift_over_many_equal_weights(backend):
    logits = (mx.arange(100_000) % 3).astype(mx.float32)[None]
    assert_follows_the_rules(logits, [RowSettings(0.7, top_p=0.9)], backend)


def test_ties_go_to_the_lowest_id_and_zeros_are_equal(backend):
    logits = mx.array([[-1, -0.0, 0.0, -0.0, 0.0]] * 2)
    samples = sample(logits, [RowSettings(), RowSettings(1, top_k=3)], candidates=True, backend=backend)
    assert samples.best.tolist() == [1, 1]
    assert samples.candidates.tolist() == [[False, True, False, False, False], [False, True, True, True, False]]


def test_any_greedy_setting_wins_over_the_others(backend):
    hot = RowSettings(50, top_k=9, top_p=0.99, min_p=0.01)
    changes = [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-300}]
    rows = [replace(hot, **change) for change in changes]
    assert sample(mx.tile(mx.arange(20.0), (5, 1)), rows, backend=backend).tokens.tolist() == [19] * 5


@pytest.mark.parametrize("settings", [RowSettings(), RowSettings(1, 5, 0.9)], ids=["greedy", "filtered"])
@pytest.mark.parametrize("width", [33, 49_152])
def test_a_failed_row_gets_a_code_and_spares_its_neighbours(backend, settings, width):
    values = np.zeros((6, width), np.float32)
    values[:, 3] = 50
    values[0, 0] = values[1, -2] = values[4, -1] = np.nan  # the last is in the padding
    values[2, 20] = np.inf
    values[3] = -np.inf
    samples = sample(mx.array(values), [settings] * 6, vocabulary=width - 1, backend=backend)
    assert samples.tokens.tolist() == samples.best.tolist() == [NOT_FINITE] * 3 + [NO_TOKEN, 3, 3]
    assert samples.confidence.tolist() == [0, 0, 0, 0, 1, 1]


def test_the_codes_become_clear_errors():
    assert check_token(0) == 0
    with pytest.raises(EdgespecError, match="NaN"):
        check_token(NOT_FINITE)
    with pytest.raises(InputError, match="banned"):
        check_token(NO_TOKEN)


def test_a_draw_depends_on_neither_place_nor_neighbours_and_leaves_the_logits(backend):
    values = np.random.default_rng(0).normal(0, 1, (len(FILTERS), 500)).astype(np.float32)
    logits, rows = mx.array(values), list(FILTERS.values())
    together = sample(logits, rows, backend=backend).tokens.tolist()
    assert sample(logits[::-1], rows[::-1], backend=backend).tokens.tolist() == together[::-1]
    assert [sample(logits[i : i + 1], [row], backend=backend).tokens.item() for i, row in enumerate(rows)] == together
    assert (np.array(logits) == values).all()


def test_top_p_on_the_device_replaces_that_of_the_rows(backend):
    rows = [RowSettings(1, top_p=0.9)] * 9 + [RowSettings()]
    top_p = mx.array([math.nan, -1e9, 0, 0.125, 0.25, 0.5, 0.51, 0.9, 1, 1])
    samples = sample(mx.zeros((10, 16)), rows, top_p=top_p, candidates=True, backend=backend)
    assert samples.candidates.sum(axis=1).tolist() == [1, 1, 1, 2, 4, 8, 9, 15, 16, 1]


@pytest.mark.parametrize("other", [RowSettings(), RowSettings(1)])
def test_without_confidence_a_greedy_row_reports_one(backend, other):
    samples = sample(mx.zeros((2, 4)), [RowSettings(), other], confidence=False, backend=backend)
    assert samples.confidence.tolist() == [1, 0.25 if other.temperature else 1]


def test_draws_follow_the_filtered_distribution_of_each_row_in_a_mixed_batch(backend):
    """The emulator is slow, and is held to the reference token for token above, so it gets fewer draws."""
    draws = 120 if backend == "metal" and not mx.metal.is_available() else 3000
    values = np.random.default_rng(1).normal(0, 1, 12).astype(np.float32)
    kinds = [FILTERS[name] for name in ("temperature", "top-k", "top-p", "min-p", "all")]
    rows = [replace(kind, seed=i % 7, position=i // 7) for i in range(draws) for kind in kinds]
    tokens = np.array(sample(mx.tile(mx.array(values), (len(rows), 1)), rows, backend=backend).tokens)
    for index, kind in enumerate(kinds):
        counts = np.bincount(tokens[index :: len(kinds)], minlength=12)
        assert reference.g_test(counts, reference.distribution(values.astype(float), kind)) > 1e-3, kind
        assert reference.g_test(counts, reference.softmax(values.astype(float) * 4)) < 1e-3


@pytest.mark.parametrize("step", [{"position": 1}, {"seed": 1}, {"seed": 2**32}], ids=str)
def test_draws_with_neighbouring_keys_are_independent(step):
    rows = [RowSettings(1, **{name: i * size for name, size in step.items()}) for i in range(8000)]
    tokens = np.array(sample(mx.zeros((8000, 8)), rows).tokens)
    assert reference.g_test(np.bincount(tokens[::2] * 8 + tokens[1::2], minlength=64), np.full(64, 1 / 64)) > 1e-3


@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize("top", [0, 1, 8, 50])
def test_logprobs_are_those_of_the_raw_or_the_filtered_distribution(backend, filtered, top):
    rows = list(FILTERS.values())
    values = np.round(np.random.default_rng(2).normal(0, 2, (len(rows), 43)) * 2) / 2
    values[:, 5] = -np.inf
    logits = mx.array(values, mx.float32)
    tokens = sample(logits, rows, vocabulary=40, backend=backend).tokens
    result = logprobs(logits, rows, tokens, top, filtered, vocabulary=40, backend=backend)
    for row, settings, token, chosen, ids, best in zip(values[:, :40], rows, tokens, *result, strict=True):
        chances = reference.distribution(row, settings) if filtered else reference.softmax(row)
        expected = [column for column in reference.ranking(row) if chances[column]][:top]
        assert chosen.item() == pytest.approx(math.log(chances[token.item()]), abs=1e-4)
        assert ids.tolist() == expected + [NO_TOKEN] * (top - len(expected))
        assert best.tolist() == pytest.approx(
            [*np.log(chances[expected]), *[-np.inf] * (top - len(expected))], abs=1e-4
        )


@pytest.mark.parametrize("name", ["temperature", "top_k", "top_p", "min_p", "seed", "position"])
@pytest.mark.parametrize("value", [-1, math.nan])
def test_a_bad_setting_is_refused_by_name_and_value(name, value):
    with pytest.raises(InputError, match=f"{name} .* not {value}"):
        RowSettings(**{name: value})


@pytest.mark.parametrize(
    ("logits", "options", "complaint"),
    [
        (mx.zeros(4), {}, "logits must be"),
        (mx.zeros((1, 0)), {}, "logits must be"),
        (mx.zeros((1, 4), mx.int32), {}, "logits must be"),
        (mx.zeros((2, 4)), {}, "2 rows"),
        (mx.zeros((1, 4)), {"vocabulary": 0}, "vocabulary"),
        (mx.zeros((1, 4)), {"ids": mx.arange(3)}, "ids"),
        (mx.zeros((1, 4)), {"top_p": mx.ones(2)}, "top_p"),
        (mx.zeros((1, 4)), {"probes": mx.array(1)}, "probes"),
        (mx.zeros((1, 4)), {"backend": "cuda"}, "backend"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(logits, options, complaint):
    with pytest.raises(InputError, match=complaint):
        sample(logits, [RowSettings()], **options)
