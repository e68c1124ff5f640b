import mlx.core as mx
import numpy as np
from hypothesis import given, strategies as st

from edgespec.drafters.trained.dflash import best_tokens


@given(width=st.integers(16, 3000), count=st.integers(1, 16), seed=st.integers(0, 99))
def test_the_best_tokens_are_those_of_a_full_sort(width, count, seed):
    shuffled = np.random.default_rng(seed).permutation(width)
    logits = np.stack([shuffled, np.arange(width), -np.arange(width)]).astype(np.float32) - width
    assert best_tokens(mx.array(logits), count).tolist() == np.argsort(-logits)[:, :count].tolist()


def test_the_best_tokens_of_a_broken_row_are_still_tokens():
    assert best_tokens(mx.full((1, 70), mx.nan), 4).max() < 70
