"""Trained drafters as a Mac runs them: in bfloat16, quantized to 4 bits, in the loop that leaves drafts on the GPU."""

import io

import mlx.core as mx
import pytest

import edgespec
from tests.drafters.test_choosing import use_preset
from tests.oracle.harness import FIXTURES, PROMPT, Case, after_loading, each_case
from tests.session.test_device_loop import watch

pytestmark = pytest.mark.oracle


@pytest.fixture(autouse=True)
def plain_mlx(monkeypatch):
    monkeypatch.setenv("EDGESPEC_BACKEND", "mlx")


def pending_operations(arrays):
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    return graph.getvalue().count("shape=rectangle")


@each_case("drafts", one_target=True)
def test_the_host_reads_once_a_round_and_no_graph_grows(case, tmp_path, monkeypatch):
    # On a CPU, MLX runs a router's or an expert's float weights in float32 only.
    dtype = mx.float32 if case.target.startswith("glm") else mx.bfloat16
    target, draft = case.prepare(tmp_path, dtype)
    with edgespec.load(target, bits=8, draft=draft, draft_bits=4) as session:
        sequence = session.sequence(case.texts[0][:PROMPT], draft_tokens=2, min_tokens=99)
        (state,) = sequence._handle.state.caches.drafts.values()
        events, pending = watch(monkeypatch, session), []
        for _ in range(12):
            (chunks,) = session.advance([sequence])
            pending.append(pending_operations(state.export().values()))
        assert events.count("read") == chunks[-1].stats.rounds
        assert chunks[-1].stats.accepted > 0
        assert max(pending[6:]) <= max(pending[:6])
        assert dtype == mx.float32 or all(array.dtype != mx.float32 for array in state.export().values())


@pytest.mark.parametrize(
    ("case", "exact"),
    [
        (Case(FIXTURES / "dspark-trained", "hybrid"), ("confidence_head",)),
        (Case(FIXTURES / "dflash2-trained", "hybrid"), ("_conv.", "candidate_selector")),
    ],
    ids=["dspark", "dflash2"],
)
def test_a_presets_drafter_comes_before_an_mtp_head_and_gets_its_bits(case, exact, tmp_path, monkeypatch):
    target, _ = Case(FIXTURES / "mtp-qwen3_5", "hybrid").prepare(tmp_path)
    use_preset(monkeypatch, target, case.folder)
    networks = []
    after_loading(monkeypatch, networks.append)
    with edgespec.load(target, draft_bits=4) as session:
        assert list(session.drafters) == ["ngram", case.folder.name.removesuffix("-trained")]
    for path, layer in networks[0].named_modules():
        if "weight" in layer and layer.weight.ndim == 2 and layer.weight.shape[1] != 8:
            assert getattr(layer, "bits", None) == (None if any(word in path for word in exact) else 4), path
