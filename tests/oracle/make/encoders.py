"""Records what sentence-transformers 6.3 makes of the tiny embedders and rerankers.

Run it from the project's root, where that library is installed: python -m tests.oracle.make.encoders
"""

import tempfile
from pathlib import Path

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.encoders import EMBEDDERS, QUERIES, RERANKERS, TEXTS, make_embedder, make_reranker


def main():
    expected = {}
    with tempfile.TemporaryDirectory() as root:
        for name, options in EMBEDDERS.items():
            embedder = SentenceTransformer(str(make_embedder(Path(root, name), **options)), device="cpu")
            expected[name] = embedder.encode(TEXTS)
            if "general" in options:
                expected[f"{name}-query"] = embedder.encode(TEXTS, prompt_name="query")
        for name, options in RERANKERS.items():
            reranker = CrossEncoder(str(make_reranker(Path(root, name), **options)), device="cpu")
            expected[name] = np.stack([reranker.predict([(query, text) for text in TEXTS]) for query in QUERIES])
    np.savez(Path(__file__).parents[1] / "fixtures" / "encoders.npz", **expected)


if __name__ == "__main__":
    main()
