"""With every weight random, each kind gives the logits that its authors' class gave."""

import pytest

from tests.oracle.harness import each_case, watch_logits

pytestmark = pytest.mark.oracle


@each_case("logits")
def test_logits_equal_the_oracles(case, tmp_path, monkeypatch):
    check = watch_logits(case, monkeypatch)
    with case.load(tmp_path) as session:
        check(session)
