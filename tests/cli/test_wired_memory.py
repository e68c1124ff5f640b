"""Nothing sets the wired limit unless it is asked to: not the library, no command, and not mlx-lm on our behalf."""

import mlx.core as mx
import pytest

from edgespec import load
from edgespec.mlx_kernels import guard


@pytest.fixture
def limits(monkeypatch):
    """The wired limits that were set, on a machine that has a Mac's working set."""
    limits = []
    monkeypatch.setenv("EDGESPEC_BACKEND", "mlx")
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 2**34})
    monkeypatch.setattr(mx, "set_wired_limit", lambda size: limits.append(size) or 0)
    return limits


def test_the_library_wires_nothing_by_default(model, limits):
    with load(model) as session:
        assert session.chat().send("Hi", max_tokens=2).tokens
    assert limits == []


@pytest.mark.parametrize("command", [("generate",), ("chat", "--no-store")])
@pytest.mark.parametrize(("flags", "wired"), [((), False), (("--no-wire-memory",), False), (("--wire-memory",), True)])
def test_a_command_wires_memory_only_with_its_flag(edgespec, model, limits, command, flags, wired):
    assert edgespec(*command, "-m", model, "--max-tokens", 2, *flags, stdin="Hi").status == 0
    assert limits == [2**34, 0] * wired


def test_timing_mlx_lm_for_a_report_wires_nothing(edgespec, tiny, limits, monkeypatch):
    monkeypatch.setattr(guard, "_TIMED_RUNS", 1)
    assert edgespec("doctor", "--report", "-m", tiny(num_hidden_layers=1)).status == 0
    assert limits == []
