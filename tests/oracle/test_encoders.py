"""Embedders and rerankers give what sentence-transformers gave for the same files."""

from pathlib import Path

import numpy as np
import pytest

import edgespec
from tests.encoders import EMBEDDERS, QUERIES, RERANKERS, TEXTS, make_embedder, make_reranker

pytestmark = [pytest.mark.oracle, pytest.mark.usefixtures("either_backend")]

EXPECTED = dict(np.load(Path(__file__).parent / "fixtures" / "encoders.npz"))


def errors(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_an_embedder_gives_the_same_vectors_together_and_alone(name, tmp_path):
    with edgespec.load_embedder(make_embedder(tmp_path, **EMBEDDERS[name])) as embedder:
        assert errors(embedder.embed(TEXTS, truncate=True), EXPECTED[name]).max() < 2e-3
        assert errors(np.stack([embedder.embed(text, truncate=True) for text in TEXTS]), EXPECTED[name]).max() < 2e-3
        if embedder.prompts:
            asked = embedder.embed(TEXTS, prompt_name="query", truncate=True)
            assert errors(asked, EXPECTED[f"{name}-query"]).max() < 2e-3


@pytest.mark.parametrize("name", RERANKERS)
def test_a_reranker_gives_the_same_scores_best_first(name, tmp_path):
    with edgespec.load_reranker(make_reranker(tmp_path, **RERANKERS[name])) as reranker:
        for query, expected in zip(QUERIES, EXPECTED[name], strict=True):
            ranked = reranker.rerank(query, TEXTS, truncate=True)
            assert [each.index for each in ranked] == list(np.argsort(-expected))
            assert [each.score for each in ranked] == pytest.approx(sorted(expected, reverse=True), abs=2e-5)
