import json
import shutil

import mlx.core as mx
import pytest

import edgespec
from edgespec import ModelError
from edgespec.drafters import trained
from edgespec.drafters.trained.config import Config
from edgespec.drafters.trained.dflash import DFlash
from edgespec.models.loading.recognising import is_drafter
from tests.oracle.harness import FIXTURES, PROMPT, Case, target_folder, watch_logits

TEXT = Case(FIXTURES / "dflash-trained", "dense").texts[0]


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with edgespec.load(target_folder("dense", tmp_path_factory.mktemp("target")), draft="none") as session:
        yield session


@pytest.fixture
def altered(tmp_path):
    """Copies a fixture with some config entries set, wherever its dialect keeps them, and its tensors changed."""

    def alter(name, change=dict, **entries):
        folder = tmp_path / "drafter"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        config = json.loads((FIXTURES / name / "config.json").read_text())
        for key, value in entries.items():
            sections = (config.get(section, {}) for section in ("dflash_config", "transformer_layer_config"))
            next((section for section in sections if key in section), config)[key] = value
        (folder / "config.json").write_text(json.dumps(config))
        if change:
            tensors = change(mx.load(str(FIXTURES / name / "model.safetensors")))
            mx.save_safetensors(str(folder / "model.safetensors"), tensors)
        return folder

    return alter


def acceptance(session, draft, **options):
    session.set_draft(draft, **options)
    reply = session.sequence(TEXT[: PROMPT + 1], draft_tokens=3, max_tokens=30).run()
    assert list(reply.tokens) == TEXT[PROMPT + 1 :][:30]
    return reply.stats.acceptance


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark", "lilicorr", "eagle3"])
def test_the_kind_is_told_from_the_config(kind, session):
    session.set_draft(FIXTURES / f"{kind}-trained")
    assert list(session.drafters) == [kind]


def test_a_new_kind_is_one_line_in_the_table(session, altered, monkeypatch):
    class Novel(DFlash):
        name = "novel"

        def __init__(self, config, target):
            super().__init__(Config(dict(config.raw, **config.get("novel_config"))), target)

    folder = altered("dflash-trained", architectures=["Novel"])
    config = json.loads((folder / "config.json").read_text())
    config["novel_config"] = config.pop("dflash_config")
    (folder / "config.json").write_text(json.dumps(config))
    assert not is_drafter(config)
    monkeypatch.setattr(trained, "KINDS", [*trained.KINDS, (lambda config: config.architecture == "Novel", Novel)])
    assert acceptance(session, folder) > 0.5
    assert session.drafters == ("novel",)


@pytest.mark.parametrize(
    ("name", "entries", "message"),
    [
        ("dflash", {"hidden_size": 64}, "hidden states of width 64, not 32"),
        ("dflash", {"num_target_layers": 36}, "model of 36 layers, not 4"),
        ("dflash", {"num_target_layers": 2, "target_num_hidden_layers": 36}, "model of 36 layers, not 4"),
        ("dflash", {"target_layer_ids": [1, 4]}, r"reads layers \[1, 4\], and the target has 4"),
        ("dflash", {"target_layer_ids": [1, 1]}, "must all differ"),
        ("dflash", {"target_layer_ids": "1,2"}, "must be a list of numbers"),
        ("dflash", {"block_size": 1}, "block_size must be a whole number of at least 2"),
        ("dflash", {"block_size": 66}, "limit of 64 draft tokens"),
        ("dflash", {"mask_token_id": None}, "mask_token_id must be a whole number"),
        ("dflash", {"mask_token_id": 64}, "mask token 64 is not in the vocabulary"),
        ("dflash", {"vocab_size": 151936}, "vocabulary has 151936 tokens, not 64"),
        ("dflash", {"vocab_size": 63}, "vocabulary has 63 tokens, not 64"),
        ("dflash", {"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ("dflash", {"layer_types": ["linear_attention"] * 2}, "uses a layer of type 'linear_attention'"),
        ("dflash", {"projector_type": "domino"}, "uses the architecture 'domino'"),
        ("dflash", {"architectures": ["DFlashLagunaForCausalLM"]}, "uses the architecture 'DFlashLagunaForCausalLM'"),
        ("dflash", {"attention_mode": "mla"}, "uses attention_mode 'mla'"),
        ("dflash", {"attention_value_scale": 0.6}, "uses attention_value_scale"),
        ("dflash-speculators", {"speculators_model_type": "peagle"}, "uses the architecture 'peagle'"),
        ("dflash-speculators", {"aux_hidden_state_layer_ids": [2, 5]}, r"reads layers \[2, 5\]"),
        ("dflash2", {"selector_top_k": 65}, "selector_top_k is larger than the vocabulary"),
        ("dflash2-speculators", {"draft_vocab_size": 40}, "uses a reduced vocabulary with dflash2"),
        ("dspark", {"architectures": ["Qwen35DSparkModel"]}, "uses the architecture 'Qwen35DSparkModel'"),
        ("dspark", {"log_snr_conditioning": True}, "uses log_snr_conditioning"),
        ("dspark", {"markov_head_type": "mamba"}, "uses the Markov head 'mamba'"),
        ("lilicorr", {"lilicorr_logit_scale": None}, "lilicorr_logit_scale must be a number"),
    ],
)
def test_a_drafter_that_cannot_work_is_refused_from_its_config_alone(name, entries, message, session, altered):
    with pytest.raises(ModelError, match=message):
        session.set_draft(altered(name, None, **entries))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("dflash", None, "has no .safetensors or pytorch_model.bin"),
        ("dflash", lambda t: t | {"g_proj.weight": mx.zeros(2)}, "unexpected g_proj.weight"),
        ("dflash", lambda t: t | {"fc.weight": mx.zeros((32, 96))}, r"fc.weight \(\[32, 96\], not \[32, 64\]\)"),
        ("dspark", lambda t: {k: v for k, v in t.items() if "markov" not in k}, "missing markov_head.markov_w1"),
        ("dspark", lambda t: {k: v for k, v in t.items() if "confidence" not in k}, "missing confidence_head"),
        ("dflash-speculators", lambda t: {k: v for k, v in t.items() if "lm_head" not in k}, "missing lm_head"),
        ("dflash-speculators", lambda t: {k: v for k, v in t.items() if k != "d2t"}, "needs a tensor d2t of 40"),
        ("dflash-speculators", lambda t: t | {"d2t": t["d2t"] + 30}, "tokens that the target lacks"),
    ],
)
def test_weights_that_differ_from_the_config_are_named(name, change, message, session, altered):
    session.set_draft("ngram")
    with pytest.raises(ModelError, match=message):
        session.set_draft(altered(name, change))
    assert list(session.drafters) == ["ngram"]


def test_sharded_weights_are_read_as_one(session, altered):
    folder = altered("dflash-trained", None)
    tensors = list(mx.load(str(FIXTURES / "dflash-trained" / "model.safetensors")).items())
    for shard in (1, 2):
        mx.save_safetensors(str(folder / f"model-0000{shard}-of-00002.safetensors"), dict(tensors[shard - 1 :: 2]))
    assert acceptance(session, folder) == acceptance(session, FIXTURES / "dflash-trained")


@pytest.mark.parametrize("scheme", [{"group_size": 32, "bits": 8}, {"mode": "mxfp8"}], ids=["affine", "mxfp8"])
def test_matrices_that_mlx_quantized_are_read(scheme, session, altered):
    def quantized(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            parts = zip(("weight", "scales", "biases"), mx.quantize(tensors[name], **scheme), strict=False)
            tensors |= {name.removesuffix("weight") + part: tensor for part, tensor in parts}
        return tensors

    assert acceptance(session, altered("dflash-trained", quantized)) > 0.6


@pytest.mark.parametrize("kind", ["dflash2", "dspark", "lilicorr"])
def test_a_vocabulary_padded_further_than_the_targets_changes_nothing(kind, session, altered):
    def padded(tensors):
        tables = ("embed_tokens", "lm_head", "markov_w", "codebook")
        return {k: mx.pad(t, [(0, 8), (0, 0)]) if any(word in k for word in tables) else t for k, t in tensors.items()}

    sizes = {"vocab_size": 72, "draft_vocab_size": 72}
    wider = acceptance(session, altered(f"{kind}-trained", padded, **sizes))
    assert wider == acceptance(session, FIXTURES / f"{kind}-trained")


def test_liquid_ais_dialect_rotates_adjacent_pairs_and_leaves_its_confidence_head_unsaid(
    altered, tmp_path, monkeypatch
):
    def interleaved(tensors):
        for name in [name for name in tensors if name.split(".")[-2][:2] in ("q_", "k_")]:
            tensors[name] = mx.unflatten(tensors[name], 0, (-1, 2, 4)).swapaxes(1, 2).flatten(0, 2)
        return tensors

    unsaid = dict.fromkeys(["projector_type", "enable_confidence_head", "confidence_head_with_markov"])
    entries = {"architectures": ["Lfm2DSparkDraftModel"], "rope_is_neox_style": False} | unsaid
    check = watch_logits(Case(FIXTURES / "dspark-specforge", "lfm2"), monkeypatch)
    drafter = altered("dspark-specforge", interleaved, **entries)
    with edgespec.load(target_folder("lfm2", tmp_path), draft=drafter) as session:
        check(session)


def test_a_drafter_whose_states_overflow_float16_serves_a_float16_target(altered, monkeypatch):
    def louder(tensors):
        return tensors | {"fc.weight": tensors["fc.weight"].astype(mx.bfloat16) * 2**14}  # a norm comes next

    monkeypatch.setenv("EDGESPEC_BACKEND", "mlx")
    with edgespec.load(FIXTURES / "targets" / "dense", draft=altered("dflash2-trained", louder)) as session:
        assert session.sequence(TEXT[: PROMPT + 1], draft_tokens=3, max_tokens=12).run().stats.acceptance > 0.6


def test_a_gemma_targets_embeddings_are_scaled_unless_the_config_gives_a_scale(altered, tmp_path):
    def drafts(**entries):
        session.set_draft(altered("dflash-trained", num_target_layers=None, **entries))
        return [list(session.sequence(TEXT[:length], draft_tokens=3).propose()) for length in (3, 6, 9)]

    with edgespec.load(target_folder("gemma", tmp_path), draft="none") as session:
        assert drafts() == drafts(input_embedding_scale=32**0.5) != drafts(input_embedding_scale=1)
