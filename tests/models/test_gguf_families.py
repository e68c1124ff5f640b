"""Each family's GGUF file, as llama.cpp's converter wrote it, gives the logits that Transformers gave.

tests/oracle/make/gguf_families.py made the files and recorded the logits.
"""

import json
import lzma
import math
from dataclasses import dataclass, replace
from itertools import cycle, product
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from edgespec import ModelError
from edgespec.models.families import FAMILIES, family_of
from edgespec.models.loading.gguf.architectures import architecture_of
from edgespec.models.loading.gguf.folder import model_folder
from edgespec.models.loading.gguf.header import read_header
from edgespec.models.model import load_model
from edgespec.models.protocols import Rows
from edgespec.models.runners.fused import FusedRunner
from tests.gguf_files import Stored, quantized, tokenizer_metadata, write_gguf

FIXTURES = Path(__file__).parents[1] / "oracle" / "fixtures" / "gguf"
RECORDED = dict(np.load(FIXTURES / "logits.npz"))
TOKENS = RECORDED.pop("tokens")
ONES = np.ones(32, np.float32)


@dataclass
class File:
    """A fixture, to be changed and written again. Its keys are without the architecture's name."""

    folder: Path
    architecture: str
    keys: dict
    tensors: dict

    def write(self, name="model.gguf", **metadata):
        keys = {f"{self.architecture}.{key}": value for key, value in self.keys.items() if value is not None}
        tensors = {name: tensor for name, tensor in self.tensors.items() if tensor is not None}
        return write_gguf(self.folder / name, self.architecture, keys | tokenizer_metadata() | metadata, tensors)

    def load(self, name="model.gguf"):
        return load_model(str(model_folder(self.write(name))), context=len(TOKENS), progress=lambda _: None)

    def dequantized(self):
        return replace(self, tensors={name: tensor.values for name, tensor in self.tensors.items()})

    def config(self):
        return architecture_of(read_header(self.write())).config

    def rename(self, old, new):
        assert any(old in name for name in self.tensors)
        self.tensors = {name.replace(old, new): tensor for name, tensor in self.tensors.items()}


@pytest.fixture
def converted(tmp_path):
    def read(case):
        (file := tmp_path / "converted.gguf").write_bytes(lzma.decompress((FIXTURES / f"{case}.gguf.xz").read_bytes()))
        header = read_header(file)
        name = header.metadata["general.architecture"]
        keys = {key.removeprefix(f"{name}."): each for key, each in header.metadata.items() if key.startswith(name)}
        tensors = {
            name: Stored(np.frombuffer(each.read(), np.uint8).reshape(*each.shape[:-1], -1), each.type)
            for name, each in header.tensors.items()
        }
        return File(tmp_path, name, keys, tensors)

    return read


def logits(model):
    """A prompt that is longer than any window, and then a few tokens alone."""
    cache, parts = model.runner.new_cache(), np.split(TOKENS, [21, 22, 23])
    outputs = [model.runner.run([Rows(mx.array(part), cache, part.size)]).logits for part in parts]
    return np.array(mx.concatenate(outputs).astype(mx.float32))


def assert_recorded(model, case):
    expected = RECORDED[case]
    np.testing.assert_allclose(logits(model)[:, : expected.shape[1]], expected, atol=1e-4)


def is_fused(model):
    return model.backend.native and bool(family_of(model.module).fused)


def test_every_architecture_has_a_fixture(converted):
    known = {family.gguf_names[0] for family in FAMILIES.values() if family.gguf}
    assert {converted(case).architecture for case in RECORDED} == known


@pytest.mark.parametrize("case", RECORDED)
def test_a_converted_file_gives_the_logits_of_transformers(converted, case, either_backend):
    model = converted(case).dequantized().load()  # gpt-oss has MXFP4, which runs in 16 bits
    assert_recorded(model, case)
    assert isinstance(model.runner, FusedRunner) == is_fused(model)


def in_codes(file):
    """With its matrices in Q4_0 and Q8_0 by turns, and scales that differ from block to block."""
    random, types = np.random.default_rng(0), cycle(["Q4_0", "Q8_0"])
    for name, tensor in file.tensors.items():
        values = tensor.values
        is_matrix = values.ndim > 1 and values.shape[-1] % 32 == 0 and name.endswith(".weight")
        if is_matrix and tensor.type.name == "F32" and "gate_inp" not in name:  # llama.cpp keeps routers float
            file.tensors[name] = quantized(values * random.uniform(0.3, 1.2, values.shape), next(types))
    return file


@pytest.mark.parametrize("case", RECORDED)
def test_a_quantized_file_gives_the_logits_of_its_values(converted, case):
    file = in_codes(converted(case))
    model, expected = file.load(), logits(file.dequantized().load("floats.gguf"))
    assert model.config["quantization"]
    assert isinstance(model.runner, FusedRunner) == is_fused(model)
    # Its activations have 16 bits, and a row may choose other experts for that.
    assert np.median((logits(model) - expected).std(-1) / expected.std()) < 0.1


@pytest.mark.parametrize("case", ["llama-biased", "qwen3_5", "qwen3_5_moe", "gemma4_moe", "gpt_oss"])
def test_codes_are_reordered_and_split_as_floats_are(converted, case, monkeypatch):
    monkeypatch.setenv("EDGESPEC_BACKEND", "mlx")  # whose layers keep MLX's layout
    file = in_codes(converted(case))
    floats = dict(file.dequantized().load("floats.gguf").module.named_modules())
    layers = {path: layer for path, layer in file.load().module.named_modules() if "scales" in layer}
    assert len(layers) > 7
    for path, layer in layers.items():
        form = {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}
        values = mx.dequantize(layer.weight, layer.scales, layer.get("biases"), **form).astype(mx.float32)
        np.testing.assert_allclose(values, floats[path].weight, atol=2e-3, err_msg=path)  # the scales have 16 bits


def test_a_routers_bias_is_not_rounded(converted):
    model = in_codes(converted("lfm2_moe")).load()
    assert model.module.layers[1].feed_forward.expert_bias.dtype == mx.float32


def test_llama_3s_factors_become_its_own_kind_of_rope(converted):
    assert converted("llama3").config()["rope_scaling"]["type"] == "llama3"


def test_a_head_for_multi_token_prediction_is_left_out_with_a_notice(converted, notices):
    assert converted("qwen3_5").load().config["num_hidden_layers"] == 2
    assert sum("multi-token prediction" in each for each in notices()) == 1


def test_mistral_small_is_a_plain_llama(converted):
    file = converted("mistral")
    file.architecture = "mistral3"
    model = file.load()
    assert_recorded(model, "mistral")
    assert model.config["model_type"] == "llama"


def test_a_gemma_3_may_have_no_window(converted):
    file = converted("gemma3")
    file.keys |= {"rope.freq_base_swa": 900.0, "rope.scaling.factor": None, "attention.sliding_window": 64}
    expected = logits(file.load())
    file.keys["attention.sliding_window"] = None
    np.testing.assert_allclose(logits(file.load("whole.gguf")), expected, atol=1e-4)


def test_a_file_from_an_old_converter_gets_llama_cpps_defaults(converted):
    file = converted("llama-biased")
    lacking = ("rope.freq_base", "rope.scaling.type", "rope.scaling.factor", "attention.key_length", "vocab_size")
    file.keys |= dict.fromkeys(lacking) | {"rope.scale_linear": 2.0, "expert_count": 0, "expert_used_count": 0}
    file.keys |= {"tensor_data_layout": "Meta AI original pth", "attention.head_dim": 16}
    config = file.config()
    assert (config["rope_theta"], config["head_dim"]) == (10_000, 16)
    assert config["rope_scaling"] == {"type": "linear", "factor": 2}


def move_keys(file, moves):
    file.keys |= {new: file.keys.pop(old) for old, new in moves.items()}


def ollamas_gemma3(file):
    move_keys(file, {"rope.freq_base": "rope.global.freq_base", "rope.freq_base_swa": "rope.local.freq_base"})
    file.keys |= {"attention.sliding_window_pattern": [True] * 5 + [False], "mm.tokens_per_image": 256}


def ollamas_gemma4(file):
    file.rename("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    file.tensors["a.conv.weight"] = ONES
    file.keys["audio.block_count"] = 1


def ollamas_gpt_oss(file):
    file.architecture = "gptoss"
    file.keys |= dict.fromkeys(["rope.scaling.type", "rope.scaling.yarn_truncate", "expert_feed_forward_length"])
    file.rename("attn_output", "attn_out")
    file.rename("attn_sinks.weight", "attn_sinks")
    file.rename("post_attention_norm", "ffn_norm")
    for layer, kind in product(("blk.0", "blk.1"), ("weight", "bias")):
        parts = [file.tensors.pop(f"{layer}.attn_{letter}.{kind}") for letter in "qkv"]
        file.tensors[f"{layer}.attn_qkv.{kind}"] = np.concatenate(parts)
        halves = [file.tensors.pop(f"{layer}.ffn_{half}_exps.{kind}") for half in ("gate", "up")]
        file.tensors[f"{layer}.ffn_gate_up_exps.{kind}"] = np.stack(halves, 2).reshape(3, -1, *halves[0].shape[2:])


def ollamas_lfm2(file):
    file.rename("token_embd_norm", "output_norm")
    file.keys["feed_forward_length"] = 80


def ollamas_ministral(file):
    moves = {f"rope.scaling.yarn_beta_{end}": f"rope.scaling.beta_{end}" for end in ("fast", "slow")}
    move_keys(file, moves | {"rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim"})
    move_keys(file, {"attention.temperature_scale": "rope.scaling_beta"})
    file.keys |= {"rope.scaling.mscale": 1.0, "image_token_index": 10, "spatial_merge_size": 2}


def ollamas_qwen3_5(file):
    file.rename("ssm_dt.bias", "ssm_dt")
    file.tensors["mtp.fc.weight"] = ONES
    file.keys |= dict.fromkeys(["attention.recurrent_layers", "full_attention_interval"])
    file.keys |= {"attention.head_count_kv": [0, 1], "ssm.v_head_reordered": True, "rope.mrope_interleaved": True}
    file.keys |= {"mrope_sections": [2, 1, 1], "feed_forward_length": 0, "norm_top_k_prob": True}


@pytest.mark.parametrize(
    ("case", "rewrite"),
    [
        ("gemma3", ollamas_gemma3),
        ("gemma4_moe", ollamas_gemma4),
        ("gpt_oss", ollamas_gpt_oss),
        ("lfm2", ollamas_lfm2),
        ("ministral3", ollamas_ministral),
        ("qwen3_5_moe", ollamas_qwen3_5),
    ],
)
def test_ollamas_spelling_gives_the_same_logits(converted, case, rewrite):
    file = converted(case).dequantized()
    rewrite(file)
    file.keys["vision.block_count"], file.tensors["v.blk.0.ln1.weight"] = 1, ONES
    assert_recorded(file.load(), case)


def deepened(file, layers):
    first = {name.removeprefix("blk.0."): each for name, each in file.tensors.items() if name.startswith("blk.0.")}
    file.tensors |= {f"blk.{layer}.{name}": each for layer in range(layers) for name, each in first.items()}
    file.keys["block_count"] = layers
    return file


@pytest.mark.parametrize(("layers", "factor", "scalar"), [(18, None, 16), (34, 8, 16), (62, 8, 32)])
def test_what_a_gemma_3_file_leaves_out_follows_from_its_size(converted, layers, factor, scalar):
    file = deepened(converted("gemma3"), layers)
    ollamas_gemma3(file)
    file.keys |= dict.fromkeys(["attention.sliding_window_pattern", "rope.scaling.type", "rope.scaling.factor"])
    file.keys["final_logit_softcapping"] = 30.0
    config = file.config()
    assert ((config["rope_scaling"] or {}).get("factor"), config["query_pre_attn_scalar"]) == (factor, scalar)


@pytest.mark.parametrize(
    ("case", "keys", "tensors", "cause"),
    [
        ("llama3", {"block_count": 10**9}, {}, "block_count = 1000000000 is impossible"),
        ("llama3", {"block_count": 2}, {}, "lacks the tensor blk.1.attn_norm"),
        ("llama3", {"attention.head_count": 0}, {}, "head_count = 0 is impossible"),
        ("llama3", {"attention.head_count_kv": 3}, {}, "4 query heads and 3 key heads"),
        ("llama3", {"embedding_length": "wide"}, {}, "embedding_length = 'wide' is impossible"),
        ("llama3", {"context_length": None}, {}, "lacks llama.context_length"),
        ("llama3", {"feed_forward_length": 96}, {}, r"ffn_gate.weight is \[64, 32\], where .* implies \[96, 32\]"),
        ("llama3", {"rope.freq_base": math.nan}, {}, "freq_base = nan is impossible"),
        ("llama3", {}, {"rope_freqs.weight": -ONES[:8]}, "not positive"),
        ("llama3", {"rope.dimension_count": 8}, {}, "dimension_count = 8, which edgespec does not support"),
        ("llama3", {"rope.scaling.type": "longrope"}, {}, "the scaling 'longrope'"),
        ("llama3", {"residual_scale": 0.5}, {}, "residual_scale = 0.5, which"),
        ("llama3", {}, {"blk.0.attn_q.bias": ONES}, "the tensor 'blk.0.attn_q.bias'"),
        ("ministral3", {"rope.scaling.factor": None}, {}, "lacks the scaling of its RoPE"),
        ("qwen3", {"pooling_type": 3}, {}, "an embedder or a reranker"),
        ("qwen3_moe", {"expert_used_count": 5}, {}, "expert_used_count = 5 is impossible"),
        ("phi4", {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}, {}, "RoPE with yarn scaling"),
        ("qwen3_5", {"ssm.group_count": 4}, {}, "4 key heads and 6 value heads"),
        ("qwen3_5", {}, {"blk.0.attn_norm.weight": None}, "only a head for multi-token prediction"),
        ("gemma3", {"final_logit_softcapping": 30.0}, {}, "final_logit_softcapping = 30.0, which"),
        ("gemma3", {"attention.sliding_window_pattern": [True, False] + [True] * 4}, {}, "no regular pattern"),
        ("gemma4", {"attention.shared_kv_layers": 3}, {}, "shares the keys"),
        ("gemma4", {}, {"rope_freqs.weight": 2 * ONES[:16]}, "RoPE factors"),
        ("lfm2", {"attention.sliding_window": 8}, {}, "sliding_window = 8, which"),
        ("phi3", {"rope.scaling.attn_factor": 2.0}, {}, "attn_factor = 2.0, which"),
    ],
)
def test_what_is_impossible_or_would_be_computed_wrongly_is_refused(converted, case, keys, tensors, cause):
    file = converted(case)
    file.keys |= keys
    file.tensors |= tensors
    with pytest.raises(ModelError, match=f"model.gguf .*{cause}"):
        file.load()


@pytest.mark.parametrize(
    ("architecture", "metadata", "cause"),
    [
        ("rwkv7", {}, "the architecture 'rwkv7', and edgespec reads GGUF files of gemma3, .*llama, "),
        ("nomic-bert", {}, "an embedder"),
        ("clip", {}, "mmproj"),
        ("controlvector", {}, "--control-vector"),
        ("llama", {"general.type": "adapter"}, "an adapter"),
        ("llama", {"prism.hadamard.version": 1}, "Hadamard"),
    ],
)
def test_another_kind_of_file_is_refused_with_its_own_cause(converted, architecture, metadata, cause):
    file = converted("llama3")
    file.architecture = architecture
    with pytest.raises(ModelError, match=cause):
        model_folder(file.write(**metadata))


@pytest.mark.parametrize("case", RECORDED)
def test_no_value_of_any_key_gives_another_error(converted, case):
    header, refused = read_header(converted(case).write()), 0
    for key, value in product(header.metadata, [0, -1, 2**24, 0.5, math.inf, "text", [], [[1]], ["a"] * 8]):
        if not key.startswith("tokenizer."):
            changed = replace(header, metadata=header.metadata | {key: value})
            try:
                json.dumps(architecture_of(changed).config, allow_nan=False)
            except ModelError:
                refused += 1
    assert refused > 50
