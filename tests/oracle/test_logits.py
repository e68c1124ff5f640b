"""With every weight random, each kind gives the logits that its authors' class gave."""

import numpy as np
import pytest
from scipy.special import softmax

from tests.oracle.harness import FIXTURES, Case, each_case, watch_logits

pytestmark = pytest.mark.oracle


@each_case("logits")
def test_logits_equal_the_oracles(case, either_backend, tmp_path, monkeypatch):
    check = watch_logits(case, monkeypatch)
    with case.load(tmp_path) as session:
        check(session)


@pytest.mark.parametrize("name", ["dflash", "dflash2", "dspark", "lilicorr", "mtp-speculators"])
def test_a_draft_is_cut_at_the_first_token_that_the_oracle_doubts(name, either_backend, tmp_path):
    case = Case(FIXTURES / name, "dense")
    expected = case.expected("logits")
    confidence = expected.get("confidence", softmax(expected["logits"], axis=-1).max(-1))
    middle = np.sort(confidence.flatten())[confidence.size // 3 :][:2].mean()
    lengths = (confidence > middle).cumprod(-1).sum(-1).tolist()
    assert len(set(lengths)) > 1
    with case.load(tmp_path) as session:
        settings = {"draft_tokens": confidence.shape[1], "min_confidence": float(middle)}
        drafts = [session.sequence(case.texts[0][: at + 1], **settings).propose() for at in expected["anchors"]]
    assert list(map(len, drafts)) == lengths
