"""The rules of docs/sampling.md in NumPy and float64. It shares no code with the package."""

import numpy as np


def noise(seed, position, ids):
    def split_mix(value):
        value = (value + 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
            value = (value ^ (value >> shift)) * factor % 2**64
        return value ^ (value >> 31)

    def mix(value):
        for shift, factor in (16, 0x7FEB352D), (15, 0x846CA68B):
            value = (value ^ (value >> shift)) * factor % 2**32
        return value ^ (value >> 16)

    high, low = divmod(split_mix(split_mix(seed) + position), 2**32)
    bits = mix((mix(np.asarray(ids, np.uint64) ^ low) + high) % 2**32) // 512
    return -np.log(-np.log((bits + 0.5) / 2**23))


def ranking(logits):
    """The columns that are not masked, best first."""
    order = np.argsort(-logits, kind="stable")
    return order[logits[order] > -np.inf]


def is_greedy(row):
    return row.temperature == 0 or row.top_k == 1 or row.top_p == 0 or row.min_p == 1


def candidates(logits, row, slack=0.0):
    """The columns that the filters keep, best first. `slack` loosens top-p and min-p by a rounding error."""
    order = ranking(logits)
    if is_greedy(row):
        return order[:1]
    order = order[: row.top_k or None]
    weights = np.exp((logits[order] - logits[order[0]]) / row.temperature)
    count = len(order)
    if row.top_p < 1:
        count = 1 + np.searchsorted(np.cumsum(weights), (row.top_p + slack) * weights.sum())
    return order[: max(1, min(count, np.sum(weights >= row.min_p * (1 - slack))))]


def distribution(logits, row, kept=None):
    kept = candidates(logits, row) if kept is None else kept
    chances = np.zeros(len(logits))
    chances[kept] = np.exp((logits[kept] - logits.max()) / (row.temperature or 1))
    return chances / chances.sum()


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def verdict(claim, draft, rows, accept_all=False, reject_all=False):
    """(tokens, accepted, ended). Each of `rows` is (draw, best, second, whether the draft token is a candidate)."""
    if claim.paused or not claim.budget:
        return [], 0, not claim.budget
    draft = [] if claim.prefill or reject_all else draft
    own = [row[1] if claim.strategy == "greedy" else row[0] for row in rows]
    agreed = 0
    while agreed < len(draft) and own[agreed] >= 0:
        token, (_, _, second, is_candidate) = draft[agreed], rows[agreed]
        ahead = range(agreed + 1, agreed + 1 + claim.window)
        confirmed = all(step < len(draft) and draft[step] == rows[step][1] for step in ahead)
        plausible = is_candidate or (token == second and confirmed)
        passes = plausible if claim.strategy == "topp" else token == own[agreed]
        if not (passes or accept_all):
            break
        agreed += 1
    emitted = []
    for token in [*draft[:agreed], own[agreed]]:
        emitted.append(token)
        if token < 0 or token in claim.end_tokens or len(emitted) == claim.budget:
            return emitted, min(agreed, len(emitted)), True
    return emitted, agreed, False


def g_test(counts, chances):
    """The p-value of counts under these chances. Rare outcomes are pooled; an impossible one gives 0."""
    from scipy.stats import power_divergence

    counts, expected = np.asarray(counts), np.asarray(chances) * np.sum(counts)
    if counts[expected == 0].any():
        return 0.0
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    pooled = [[*values[common], *([values[rare].sum()] if rare.any() else [])] for values in (counts, expected)]
    return power_divergence(*pooled, lambda_="log-likelihood").pvalue
