"""A saved cache serves only where the same numbers would be computed."""

import mlx.core as mx
import pytest

import edgespec
from edgespec.mlx_kernels.backend import native
from tests.models.kernels import isa, load, needs_kernels  # noqa: F401

SETTINGS = {"max_tokens": 8, "temperature": 0.9, "seed": 1}
CHANGES = {
    "nothing": lambda patch: None,
    "device": lambda patch: patch.setattr(
        mx, "device_info", lambda info=mx.device_info: info() | {"device_name": "M9"}
    ),
    "TF32": lambda patch: patch.setenv("MLX_ENABLE_TF32", "2"),
    "mlx-lm": lambda patch: patch.setattr("edgespec.models.backends.mlx_lm_version", "99"),
    "quantizer": lambda patch: patch.setattr("edgespec.models.loading.quantizing.VERSION", 99),
}


def save_chat(session, file):
    chat = session.chat()
    chat.send("Hello", **SETTINGS)
    chat.save(file)
    return chat.messages


def assert_resumed(session, file, messages, notices, *, rebuilt):
    chat = session.resume(file)
    assert chat.messages == messages
    assert (chat.send("Go on", **SETTINGS).stats.cached_tokens == 0) == rebuilt
    assert len([each for each in notices() if "another back end" in each]) == rebuilt


@pytest.mark.parametrize("change", CHANGES)
def test_a_cache_is_rebuilt_when_its_numbers_may_differ(tiny, tmp_path, monkeypatch, notices, change):
    options, file = {"bits": 8, "draft": "none", "prefix_cache_bytes": 0}, tmp_path / "chat.edgespec"
    messages = save_chat(edgespec.load(tiny(), **options), file)
    CHANGES[change](monkeypatch)
    assert_resumed(edgespec.load(tiny(), **options), file, messages, notices, rebuilt=change != "nothing")


@needs_kernels
def test_a_cache_from_another_instruction_set_is_rebuilt(tiny, tmp_path, monkeypatch, notices, isa):  # noqa: F811
    monkeypatch.setenv("EDGESPEC_BACKEND", "cpu")
    session, file = edgespec.load(tiny(), draft="none", prefix_cache_bytes=0), tmp_path / "chat.edgespec"
    messages = save_chat(session, file)
    native().use_isa("portable")
    assert_resumed(session, file, messages, notices, rebuilt=isa != "portable")


@needs_kernels
def test_weights_that_another_instruction_set_quantized_are_not_taken(tiny, home, monkeypatch, isa):  # noqa: F811
    monkeypatch.setenv("EDGESPEC_BACKEND", "cpu")
    for name in (isa, "portable"):
        native().use_isa(name)
        edgespec.load(tiny(), bits=8, draft="none")
    assert len(list((home / "cache" / "weights").iterdir())) == len({isa, "portable"})
