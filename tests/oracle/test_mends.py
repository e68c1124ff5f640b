"""The families that mlx-lm computes wrongly give what Transformers gave. make/mends.py recorded that."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import edgespec
from edgespec.models.families import FAMILIES
from edgespec.models.model import load_model
from edgespec.models.protocols import Rows
from tests.tiny import make_model, write_tokenizer

pytestmark = pytest.mark.oracle

RECORDED = np.load(Path(__file__).parent / "fixtures" / "mends.npz")


def written(folder, family, without="\0"):
    arrays = {key.partition("/")[2]: RECORDED[key] for key in RECORDED if key.startswith(f"{family}/")}
    (folder / "config.json").write_text(arrays.pop("config").item())
    tensors = {name: mx.array(each) for name, each in arrays.items() if name != "logits" and without not in name}
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    write_tokenizer(folder)
    return str(folder)


def logits(folder, **options):
    runner = load_model(folder, progress=lambda _: None, **options).runner
    cache = runner.new_cache()
    parts = [runner.run([Rows(part, cache, part.size)]).logits for part in mx.split(mx.arange(16), [15])]
    return np.array(mx.concatenate(parts).astype(mx.float32))


@pytest.mark.parametrize("family", ["phimoe", "solar_open", *(name for name, row in FAMILIES.items() if row.mend)])
def test_a_mended_family_gives_the_logits_of_transformers(tmp_path, family):
    np.testing.assert_allclose(logits(written(tmp_path, family)), RECORDED[f"{family}/logits"], atol=2e-5, rtol=0)


def test_a_router_has_its_bias_when_quantized_and_when_its_weights_were_kept(tmp_path):
    first, kept = (logits(written(tmp_path, "ernie4_5_moe"), bits=8) for _ in range(2))
    assert np.array_equal(first, kept)
    np.testing.assert_allclose(kept, RECORDED["ernie4_5_moe/logits"], atol=0.1)


def test_a_routers_bias_keeps_its_precision_in_a_bfloat16_model(tmp_path):
    """The published biases share a large offset, beside which bfloat16 would lose their differences."""
    file = Path(written(tmp_path, "ernie4_5_moe"), "model.safetensors")
    tensors, found = mx.load(str(file)), []
    mx.eval(tensors)
    for offset in (0, 256):
        stored = {name: x + offset if name.endswith("_bias") else x.astype(mx.bfloat16) for name, x in tensors.items()}
        mx.save_safetensors(str(file), stored)
        found.append(logits(str(tmp_path), bits=8))
    assert np.array_equal(*found)


def test_a_conversion_that_lost_its_routers_biases_is_refused(tmp_path):
    with pytest.raises(edgespec.ModelError, match=r"lacks its routers' biases.*original release"):
        edgespec.load(written(tmp_path, "ernie4_5_moe", without="correction_bias"), draft="none")


def test_a_cache_that_was_saved_without_the_mend_does_not_serve(tmp_path, monkeypatch):
    folder = written(tmp_path, "glm")
    mended = load_model(folder, progress=lambda _: None).numerics
    monkeypatch.delitem(FAMILIES, "glm")
    assert load_model(folder, progress=lambda _: None).numerics != mended


@pytest.mark.parametrize(("groups", "changes"), [(1, False), (2, True)])
def test_a_mend_changes_the_identity_only_with_the_numbers(tmp_path, monkeypatch, groups, changes):
    folder = str(make_model(tmp_path, "mamba2", n_groups=groups))
    mended, expected = load_model(folder, progress=print).identity, logits(folder)
    monkeypatch.delitem(FAMILIES, "mamba2")
    assert (load_model(folder, progress=print).identity != mended) == changes
    assert np.array_equal(logits(folder), expected) != changes


def test_a_multiplier_that_would_be_ignored_is_refused(tmp_path):
    folder, config = written(tmp_path, "falcon_h1"), tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attention_in_multiplier": 0.5}))
    with pytest.raises(edgespec.ModelError, match="attention_in_multiplier"):
        logits(folder)


def test_an_activation_that_would_be_ignored_is_refused(tmp_path):
    with pytest.raises(edgespec.ModelError, match="activation relu"):
        edgespec.load(make_model(tmp_path, model_type="starcoder2", hidden_act="relu"), draft="none")
