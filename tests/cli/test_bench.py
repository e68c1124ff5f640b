import json
from dataclasses import replace

import pytest

import edgespec
from edgespec.cli.bench import PROMPTS, is_repetitive
from edgespec.cli.main import run


@pytest.fixture
def bench(tiny):
    return lambda *flags: run(["bench", "-m", str(tiny()), "--max-tokens", "6", "--repeats", "1", *flags])


def test_every_kind_of_prompt_is_timed_both_ways(bench, tiny, capsys, monkeypatch):
    monkeypatch.setattr("edgespec.drafters.cache._MOST_READ", 2000)  # so that the drafter is always right
    assert bench("--json", "--draft", str(tiny()), "--draft-tokens", "2") == 0
    rows = json.loads(capsys.readouterr().out)["prompts"]
    assert [row["kind"] for row in rows] == list(PROMPTS)
    for row in rows:
        assert (row["identical"], row["acceptance"]) == (True, 1)
        assert row["pacing"] == "Drafting: the draft length is fixed at 2"
        assert row["speedup"] == pytest.approx(row["speculative_tps"] / row["plain_tps"])


@pytest.mark.parametrize(("exact", "gap", "status"), [(False, 0.01, 0), (False, 2.0, 1), (True, 0.01, 1)])
def test_a_difference_is_shown_and_fails_unless_rounding_explains_it(bench, monkeypatch, capsys, exact, gap, status):
    compare = edgespec.Chat.compare

    def parting(chat):
        found = compare(chat)
        drafted = replace(found.drafted, stats=replace(found.drafted.stats, exact=exact))
        return replace(found, drafted=drafted, first_difference=3, logit_gap=gap)

    monkeypatch.setattr(edgespec.Chat, "compare", parting)
    assert bench("--kind", "code") == status
    printed = capsys.readouterr().out
    assert f"until 3 (logit gap {gap:.3f})" in printed and "\ncode  Drafting " in printed


def test_an_unknown_kind_is_refused(bench, capsys):
    assert bench("--kind", "poem") == 2
    assert "chat, code, maths, summary, edit" in capsys.readouterr().err


def test_text_that_loops_is_flagged():
    assert is_repetitive([*range(10)] * 6)
    assert not is_repetitive([*range(50), *range(10)])


@pytest.mark.parametrize(("flags", "exact"), [(["--exact"], True), (["--no-exact"], False)])
def test_it_says_whether_rows_are_exact(bench, monkeypatch, capsys, flags, exact):
    monkeypatch.setenv("EDGESPEC_BACKEND", "mlx")
    assert bench("--kind", "chat", *flags) == bench("--kind", "chat", "--json", *flags) == 0
    *_, sentence, figures = capsys.readouterr().out.splitlines()
    assert sentence.startswith("Rows are exact" if exact else "Rows are not exact")
    assert json.loads(figures)["exact"] is exact
