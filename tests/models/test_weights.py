import gc
import json
import os
import resource
import shutil
import time
from itertools import cycle
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from edgespec.errors import CancelledError, ModelError
from edgespec.mlx_kernels.backend import native, native_problem
from edgespec.models.loading import weights_cache
from edgespec.models.loading.progress import ignore
from edgespec.models.loading.quantizing import leaves
from edgespec.models.loading.weights import WeightsLoader
from edgespec.models.model import load_model
from edgespec.models.patches.native_ops import accelerate
from edgespec.models.protocols import Rows
from edgespec.models.runners.fused import FusedRunner, fused_runner
from tests.models.kernels import calibration, error, ids, isa, load, needs_kernels, normal  # noqa: F401
from tests.tiny import make_model

TOKENS = ids(9)[None]


@pytest.fixture
def folder(tmp_path):
    return make_model(tmp_path / "model")


def kept(home):
    return list(home.glob("cache/weights/*"))


def load_with_stages(folder, bits, adapter=None):
    reports = []
    module = load(folder, bits, adapter, lambda *report: reports.append(report))
    assert reports[-1][1] == reports[-1][2]
    return module(TOKENS), {stage for stage, _, _ in reports}


def store_quantized(folder, bits):
    module = load(folder)
    nn.quantize(module, 64, bits)
    store(folder, module, {"group_size": 64, "bits": bits})


def store(folder, module, quantization):
    module.save_weights(str(folder / "model.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization": quantization}))


def write_adapter(folder, model, kind="lora", seed=0):
    """Returns mlx-lm's logits with the adapter."""
    module, parameters = load(model), {"rank": 4, "scale": 2.0, "dropout": 0.5}
    module.freeze()
    linear_to_lora_layers(module, 2, parameters, use_dora=kind == "dora")
    trainable = tree_flatten(module.trainable_parameters())
    weights = {name: 0.06 * normal(*x.shape, seed=seed) + name.endswith(".m") for name, x in trainable}
    module.load_weights(list(weights.items()), strict=False)
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    config = {"fine_tune_type": kind, "num_layers": 2, "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    module.eval()
    return module(TOKENS)


@pytest.mark.parametrize("backend", ["", "mlx"])
def test_weights_are_quantized_once_and_then_read_back(folder, monkeypatch, backend):
    monkeypatch.setenv("EDGESPEC_BACKEND", backend)
    (first, made), (second, read) = load_with_stages(folder, 8), load_with_stages(folder, 8)
    assert (made, read) == ({"quantize"}, {"load"})
    assert mx.array_equal(first, second)
    assert 0 < error(first, load(folder)(TOKENS)) < 0.05
    assert load_with_stages(folder, 4)[1] == {"quantize"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: b"\xff" * 8 + data[8:],
        lambda data: data.replace(b"lm_head", b"lm_hexd"),
        lambda data: data.replace(b'"U32"', b'"I32"'),
        lambda data: data[:-900] + bytes([data[-900] ^ 1]) + data[-899:],
    ],
)
def test_a_damaged_copy_is_made_again_with_one_notice(folder, home, notices, damage):
    expected = load(folder, 8)(TOKENS)
    (path,) = kept(home)
    path.write_bytes(damage(path.read_bytes()))
    assert mx.array_equal(load(folder, 8)(TOKENS), expected)
    assert load_with_stages(folder, 8)[1] == {"load"}
    assert ["damaged" in sentence for sentence in notices()] == [True]


def load_packed(folder):
    stages = set()
    loader = WeightsLoader(folder, bits=8, adapter=None, fingerprint="a", packed=True)
    return loader.load(lambda stage, *_: stages.add(stage), calibration)[0](TOKENS).tolist(), stages


@needs_kernels
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: data[4096:8192] + data[:4096] + data[8192:],
        lambda data: data + data[-64:],
        lambda data: data[:-90] + bytes([data[-90] ^ 1]) + data[-89:],
    ],
)
def test_a_damaged_packed_copy_is_made_again_with_one_notice(folder, home, notices, damage):
    expected, _ = load_packed(folder)
    (path,) = kept(home)
    path.write_bytes(damage(path.read_bytes()))
    assert load_packed(folder)[0] == expected
    assert load_packed(folder) == (expected, {"load"})
    assert ["damaged" in sentence for sentence in notices()] == [True]


@needs_kernels
def test_a_copy_large_enough_to_be_mapped_is_checked_counted_and_let_go(tmp_path, home, notices):
    folder = make_model(tmp_path, hidden_size=512, intermediate_size=5120, num_hidden_layers=2, dtype=mx.bfloat16)
    expected, _ = load_packed(folder)
    (path,) = kept(home)
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"damage")
    assert load_packed(folder)[0] == expected
    assert len(notices()) == 1
    gc.collect()
    before = mx.get_active_memory()
    loader = WeightsLoader(folder, bits=8, adapter=None, fingerprint="a", packed=True)
    model, _ = loader.load(lambda *_: None, calibration)
    del loader
    runner = fused_runner(model)
    assert 1 < (mx.get_active_memory() - before) / path.stat().st_size < 1.2
    assert model(TOKENS).tolist() == expected
    del model, runner
    assert str(path) not in Path("/proc/self/maps").read_text()


@needs_kernels
def test_a_file_in_small_pages_reads_the_same_while_it_moves_to_huge_ones():
    modes = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not modes.exists() or "[never]" in modes.read_text():
        pytest.skip("This system has no huge pages.")
    content = np.random.default_rng(0).bytes((16 << 20) + 640)
    with os.fdopen(os.memfd_create("small-pages"), "w+b", buffering=0) as file:
        file.write(content)
        mapped = native().map_file(file.fileno())
    assert "small-pages" in Path("/proc/self/maps").read_text()
    mapped.move_to_huge_pages()
    deadline = time.monotonic() + 120
    while "small-pages" in Path("/proc/self/maps").read_text():
        assert np.asarray(mapped.lines).tobytes() == content and time.monotonic() < deadline
    assert np.asarray(mapped.lines).tobytes() == content


@needs_kernels
@pytest.mark.parametrize(("limit", "moves"), [(resource.RLIM_INFINITY, 1), (2**46, 0)])
def test_a_limit_on_addresses_is_left_to_the_caches(folder, monkeypatch, limit, moves):
    moved = []
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limit, limit))
    monkeypatch.setattr(native().MappedFile, "move_to_huge_pages", lambda file: moved.append(None))
    load_packed(folder)
    assert len(moved) == moves


def test_the_copy_used_longest_ago_makes_room(tmp_path, home, monkeypatch):
    first, second, third = (make_model(tmp_path / name) for name in "abc")
    load(first, 8)
    monkeypatch.setattr(weights_cache, "CAP", int(2.5 * kept(home)[0].stat().st_size))
    for model in (second, first, third):
        load(model, 8)
    assert len(kept(home)) == 2
    assert load_with_stages(first, 8)[1] == {"load"}


def test_a_full_disk_is_said_and_the_model_still_loads(folder, home, notices, monkeypatch):
    usage = shutil.disk_usage(home)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert load_with_stages(folder, 8)[1] == {"quantize"}
    assert not kept(home)
    assert "nearly full" in notices()[0]


def test_a_cancelled_load_keeps_nothing(folder, home):
    def cancel(*_):
        raise CancelledError

    with pytest.raises(CancelledError):
        load(folder, 8, report=cancel)
    assert not kept(home)


def test_stored_bits_are_used_as_they_are_and_others_refused(folder, home):
    store_quantized(folder, 4)
    assert mx.array_equal(load(folder, 4)(TOKENS), load(folder)(TOKENS))
    assert not kept(home)
    with pytest.raises(ModelError, match="stored at 4 bits"):
        load(folder, 8)


@needs_kernels
def test_a_checkpoint_of_mixed_formats_is_fused_and_exact(folder, notices):
    module = load(folder)
    affine = [{"group_size": 32, "bits": bits} for bits in (6, 3, 8, 5, 4, 2)]
    formats = cycle([*affine, {"group_size": 32, "bits": 4, "mode": "mxfp4"}])
    schemes = {path: next(formats) for path, layer in leaves(module).items() if hasattr(layer, "to_quantized")}
    nn.quantize(module, class_predicate=lambda path, _: schemes.get(path, False))
    store(folder, module, affine[0] | schemes)
    model = load_model(str(folder), progress=ignore)
    cache = model.runner.new_cache()
    alone = mx.concatenate([model.runner.run([Rows(token, cache, 1)]).logits for token in TOKENS.T])
    together = model.runner.run([Rows(TOKENS[0], model.runner.new_cache(), TOKENS.size)]).logits
    assert isinstance(model.runner, FusedRunner) and model.exact and not notices()
    assert mx.array_equal(alone, together)
    assert error(together, module(TOKENS)[0]) < 0.05


def test_a_draft_model_shares_only_the_very_same_tokenizer(tmp_path):
    target = load_model(str(make_model(tmp_path / "target")), progress=ignore)
    small = make_model(tmp_path / "small", num_hidden_layers=1)
    assert load_model(str(small), target=target, progress=ignore).tokenizer is target.tokenizer
    (small / "chat_template.jinja").write_text("its own")
    assert load_model(str(small), target=target, progress=ignore).tokenizer.template == "its own"


def test_code_shipped_with_a_model_is_not_run(tmp_path):
    folder = make_model(tmp_path, model_file="custom.py")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ModelError, match="never runs"):
        load(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["lora", "dora"])
@pytest.mark.parametrize("base", ["float", "quantized on loading", "stored quantized"])
def test_an_adapter_has_the_effect_that_it_has_in_mlx_lm(folder, tmp_path, kind, base):
    if base == "stored quantized":
        store_quantized(folder, 4)
    expected = write_adapter(tmp_path / "adapter", folder, kind)
    assert error(load(folder)(TOKENS), expected) > 0.25
    module = load(folder, 8 if base == "quantized on loading" else None, tmp_path / "adapter")
    if not native_problem():
        accelerate(module)
        assert (fused_runner(module) is None) == (base == "stored quantized")
    assert error(module(TOKENS), expected) < (1e-3 if base == "float" else 0.06)


def test_a_changed_adapter_is_quantized_afresh_and_one_of_another_model_refused(folder, tmp_path):
    for seed in range(2):
        write_adapter(tmp_path / "adapter", folder, seed=seed)
        assert load_with_stages(folder, 8, tmp_path / "adapter")[1] == {"quantize"}
    with pytest.raises(ModelError, match=r"adapter .* cannot be applied"):
        load(make_model(tmp_path / "other", hidden_size=32), adapter=tmp_path / "adapter")
