"""A config.json means what it means to Transformers, however it is spelled."""

import json
import math

import mlx.core as mx
import numpy as np
import pytest

import edgespec
from edgespec.models.model import load_model
from edgespec.models.protocols import Rows
from tests.tiny import make_model, with_longrope

PLAIN = {"rope_type": "default", "rope_theta": 50.0}
LINEAR = {"rope_type": "linear", "factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
TYPES = ["sliding_attention", "full_attention"]
GEMMA = {"kind": "gemma3", "rope_theta": 200.0, "rope_local_base_freq": 50.0, "rope_scaling": LINEAR}
GEMMA_ROPES = {"full_attention": LINEAR | {"rope_theta": 200.0}, "sliding_attention": PLAIN}
OLDER = ("rope_theta", "rope_scaling", "rope_local_base_freq", "sliding_window_pattern", "partial_rotary_factor")
OLDER += ("num_experts", "global_head_dim")
GEMMA4 = {
    "model_type": "gemma4_text",
    "layer_types": TYPES,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
}
PHI3_SMALL = {
    "dense_attention_every_n_layers": 2,
    "ff_intermediate_size": 64,
    "gegelu_limit": 20.0,
    "layer_norm_epsilon": 1e-5,
}
SPELLINGS = {
    "llama": ({"rope_theta": 50.0}, {"rope_parameters": PLAIN}),
    "qwen2": ({"model_type": "qwen2", "rope_theta": 50.0, "rope_scaling": YARN}, {"rope_parameters": PLAIN | YARN}),
    "phi3": (
        {"model_type": "phi3", "rope_theta": 50.0, "partial_rotary_factor": 0.5},
        {"rope_parameters": PLAIN | {"partial_rotary_factor": 0.5}},
    ),
    "qwen3_moe": ({"kind": "moe", "rope_theta": 50.0}, {"rope_parameters": PLAIN, "num_local_experts": 4}),
    "gemma3": (GEMMA, {"rope_parameters": GEMMA_ROPES, "layer_types": TYPES}),
    "gemma4": (GEMMA4 | {"global_head_dim": 64}, {"per_layer_config": {"1": {"head_dim": 64}}}),
    "yarn": (
        {"rope_scaling": YARN | {"mscale": 3}},
        {"rope_scaling": YARN | {"attention_factor": 0.1 * 3 * math.log(4) + 1}},
    ),
}


def respell(folder, **newer):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in OLDER} | newer))
    return folder


def load(folder, **options):
    return load_model(str(folder), progress=lambda _: None, **options)


def logits(folder, **options):
    runner = load(folder, **options).runner
    return np.array(runner.run([Rows(mx.arange(24), runner.new_cache(), 24)]).logits)


@pytest.mark.parametrize("name", SPELLINGS)
def test_two_spellings_give_the_same_logits(tmp_path, name):
    older, newer = SPELLINGS[name]
    expected = logits(make_model(tmp_path, **older))
    assert np.array_equal(logits(respell(tmp_path, **newer)), expected)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_qwen_3_5_loads_as_transformers_saves_its_text_model(tmp_path, family):
    experts = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    keys = experts | {"shared_expert_intermediate_size": 32} if "moe" in family else {}
    expected, saved = logits(make_model(tmp_path, "qwen3_5", model_type=family, **keys)), {}
    for path, tensor in mx.load(str(tmp_path / "model.safetensors")).items():
        layer, _, projection = path.removeprefix("language_model.").partition(".switch_mlp.")
        each_expert = {f"{layer}.experts.{number}.{projection}": each for number, each in enumerate(tensor)}
        saved |= each_expert if projection else {layer: tensor}
    mx.eval(saved)
    mx.save_safetensors(str(tmp_path / "model.safetensors"), saved)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace(family, f"{family}_text"))
    assert np.array_equal(logits(tmp_path), expected)


def test_a_text_config_is_translated_too(tmp_path):
    expected = logits(make_model(tmp_path, **GEMMA))
    text = json.loads((respell(tmp_path, **SPELLINGS["gemma3"][1]) / "config.json").read_text())
    whole = {"model_type": "gemma3", "vocab_size": text["vocab_size"], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(whole))
    weights = {f"language_model.{name}": each for name, each in mx.load(str(tmp_path / "model.safetensors")).items()}
    mx.eval(weights)
    mx.save_safetensors(str(tmp_path / "model.safetensors"), weights)
    assert np.array_equal(logits(tmp_path), expected)


@pytest.mark.parametrize(
    ("kind", "rope", "changes"),
    [
        ("llama", PLAIN, True),
        ("llama", PLAIN | {"rope_theta": 10000.0}, False),
        ("qwen3", PLAIN, False),
        ("qwen3", PLAIN | YARN, False),
        ("qwen3_5", PLAIN, False),
        ("lfm2", PLAIN, False),
    ],
)
def test_a_translation_changes_the_identity_only_with_the_numbers(tmp_path, monkeypatch, kind, rope, changes):
    respell(make_model(tmp_path, kind), rope_parameters=rope)
    translated = load(tmp_path).identity
    for reader in ("patches.configs", "loading.weights"):
        monkeypatch.setattr(f"edgespec.models.{reader}.older_keys", lambda config: {})
    assert (load(tmp_path).identity != translated) == changes


@pytest.mark.parametrize(
    ("kind", "keys", "changes"),
    [
        ("llama", {"truncate": False}, True),
        ("llama", {"attention_factor": 1.0}, True),
        ("llama", {"attention_factor": 1.1386294}, False),
        ("moe", {}, True),
        ("moe", LINEAR, True),
        ("moe", {"rope_type": "default"}, False),
    ],
)
def test_a_mended_rope_changes_the_identity_only_with_the_numbers(tmp_path, monkeypatch, kind, keys, changes):
    mended, expected = load(make_model(tmp_path, kind, rope_scaling=YARN | keys)).identity, logits(tmp_path)
    for reader in ("patches.rope", "model"):
        monkeypatch.setattr(f"edgespec.models.{reader}.ignored_rope_keys", lambda config: {})
    assert (load(tmp_path).identity != mended) == changes
    assert np.array_equal(logits(tmp_path), expected) != changes


@pytest.mark.parametrize("family", ["phi3", "phimoe", "llama"])
def test_longrope_has_its_short_factors_unless_a_longer_context_is_asked_for(tmp_path, family, either_backend):
    both, short, long = (
        with_longrope(tmp_path / str(factors), family, *factors) for factors in ((2, 9), (2, 2), (9, 9))
    )
    assert not np.allclose(logits(short), logits(long), atol=1e-2)
    for context, same, most in ((None, short, 32), (32, short, 32), (33, long, 256)):
        np.testing.assert_allclose(logits(both, context=context), logits(same), atol=1e-4)
        assert load(both, context=context).max_context == most
    assert load(both).identity != load(both, context=33).identity and load(short).max_context == 256


def test_a_family_in_which_mlx_lm_ignores_longrope_is_refused(tmp_path):
    folder = with_longrope(tmp_path, "phi3small", 2, 9, **PHI3_SMALL)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"longrope"', '"su"'))  # as Phi-3-small calls it
    with pytest.raises(edgespec.ModelError, match="ignores LongRoPE"):
        load(folder)


def test_the_user_is_told_how_to_get_longrope_s_longer_context(tmp_path, notices):
    folder = with_longrope(tmp_path, "phi3", 2, 9)
    for context, length in ((None, 32), (20, 20), (100, 100)):
        with edgespec.load(folder, draft="none", context=context) as session:
            assert session.context_length == length
    (said,) = notices()
    assert "is 32 tokens. With a larger --context, up to 256," in said


@pytest.mark.parametrize(
    "newer", [{"layer_types": TYPES[::-1]}, {"rope_parameters": GEMMA_ROPES | {"sliding_attention": PLAIN | LINEAR}}]
)
def test_what_the_older_keys_cannot_express_is_refused(tmp_path, newer):
    with pytest.raises(edgespec.ModelError, match=next(iter(newer))):
        edgespec.load(make_model(tmp_path, "gemma3", **newer), draft="none")


@pytest.mark.parametrize(
    ("config", "held"),
    [
        ({"model_type": "mistral"}, True),
        ({"model_type": "mistral", "sliding_window": None}, False),
        ({"model_type": "mistral", "layer_types": TYPES}, False),
        ({"model_type": "qwen2", "use_sliding_window": True, "layer_types": TYPES}, True),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 2}, False),
        ({"model_type": "qwen2", "use_sliding_window": False, "max_window_layers": 1}, False),
    ],
)
def test_the_context_is_held_to_a_window_that_would_not_be_applied(tmp_path, notices, config, held):
    make_model(tmp_path, model_type=config["model_type"].replace("mistral", "llama"))
    respell(tmp_path, **{"sliding_window": 64} | config)
    with edgespec.load(tmp_path, draft="none") as session:
        assert session.context_length == (64 if held else 2048)
    assert any("sliding window" in each for each in notices()) == held
