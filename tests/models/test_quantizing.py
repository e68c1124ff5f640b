import gc
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx_lm.models import activations, llama
from mlx_lm.models.switch_layers import SwitchLinear

import edgespec
from edgespec.errors import CancelledError
from edgespec.mlx_kernels import rounding
from edgespec.models.calibration import calibration_tokens
from edgespec.models.loading.progress import ignore
from edgespec.models.loading.quantizing import leaves, quantize
from edgespec.models.model import load_model
from edgespec.models.patches.native_ops import accelerate
from edgespec.models.protocols import Rows
from edgespec.models.tokenizer import Tokenizer
from tests.doubles import Knowing
from tests.models.kernels import calibration, error, ids, isa, load, mean_kl, needs_kernels, normal  # noqa: F401
from tests.models.test_families import family
from tests.tiny import KINDS, SMOL, TEMPLATE, make_model, write_tokenizer

on_both_backends = pytest.mark.parametrize("backend", ["", "mlx"])


def values(codes, scales, biases, bits, group=64):
    return mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32), group, bits)


def values_of(layer):
    return values(layer.weight, layer.scales, layer.biases, layer.bits, layer.group_size)


def logits(model, tokens):
    return model.runner.run([Rows(mx.array(tokens), model.runner.new_cache(), len(tokens))]).logits


@needs_kernels
@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("bits", [3, 4, 5, 6, 8])
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)
@pytest.mark.parametrize("group", [32, 64])
def test_searched_scales_lose_less_than_mlx_own(bits, dtype, group):
    weight = mx.concatenate([0.05 * normal(40, 256), mx.zeros((1, 256)), mx.full((1, 256), 0.25)]).astype(dtype)
    ours, stock = (values(*method(weight, group, bits), bits, group) for method in (rounding.quantize, mx.quantize))
    assert error(ours, weight) < 0.95 * error(stock, weight)


@needs_kernels
@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("bits", "dtype"), [(3, mx.float16), (4, mx.bfloat16), (5, mx.float32), (6, mx.bfloat16)])
def test_the_native_search_is_the_plain_one(monkeypatch, bits, dtype):
    """Each of two experts has its own importance. Two rows hold a single value."""
    weight = mx.concatenate([0.05 * normal(2, 9, 128), mx.zeros((2, 1, 128)), mx.full((2, 1, 128), 0.25)], 1)
    arguments = weight.astype(dtype), 64, bits, mx.exp(normal(2, 128))
    native = values(*rounding.quantize(*arguments), bits)
    monkeypatch.setenv("EDGESPEC_BACKEND", "mlx")
    monkeypatch.setattr(rounding, "_CHUNK", 3 * 128)
    plain = values(*rounding.quantize(*arguments), bits)
    assert mx.isclose(native, plain, atol=1e-5).mean() > 0.95
    assert mx.array_equal(plain[:, -2:], weight[:, -2:]) and mx.array_equal(native[:, -2:], weight[:, -2:])


class Uneven(nn.Module):
    """A few of its inputs are far larger than the rest, as in a trained model. The last expert is never chosen."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.linear, self.unused, self.experts = nn.Linear(256, 32), nn.Linear(256, 32), SwitchLinear(256, 32, 3)
        self._sizes = gain * mx.where(mx.arange(256) % 32 == 5, 30, 1)
        self._sizes = mx.stack([self._sizes, mx.roll(self._sizes, 7)])

    def __call__(self, tokens, cache=None):
        self.read = tokens.shape
        x, chosen = normal(tokens.size, 1, 256), tokens.reshape(-1) % 2
        return self.linear(x * self._sizes[0]), self.experts(x * self._sizes[chosen][:, None], chosen)


def quantized_twins(gain=1.0):
    """A float module, then one quantized with calibration and one without."""
    modules = [Uneven(gain) for _ in range(3)]
    for module in modules[1:]:
        module.update(modules[0].parameters())
    quantize(modules[1], 4, calibration)
    quantize(modules[2], 4)
    return modules


@on_both_backends
def test_the_columns_that_meet_large_inputs_lose_least(monkeypatch, backend):
    monkeypatch.setenv("EDGESPEC_BACKEND", backend)
    outputs = [module(ids(50)) for module in quantized_twins()]
    for right, calibrated, blind in zip(*outputs, strict=True):
        assert error(calibrated, right) < 0.6 * error(blind, right)


@on_both_backends
@pytest.mark.parametrize("gain", [1, 0, 1e30], ids=["ordinary inputs", "zeros", "an overflow"])
def test_what_the_text_never_reaches_or_says_nothing_of_is_still_sound(monkeypatch, backend, gain):
    monkeypatch.setenv("EDGESPEC_BACKEND", backend)
    floats, calibrated, blind = quantized_twins(gain)
    assert type(calibrated.unused) is nn.QuantizedLinear
    assert mx.array_equal(values_of(calibrated.unused), values_of(blind.unused))
    ours, theirs = (error(values_of(each.experts)[2], floats.experts.weight[2]) for each in (calibrated, blind))
    assert ours < 1.4 * theirs


@on_both_backends
def test_an_expert_that_the_text_never_reaches_gets_the_average_importance(monkeypatch, backend):
    monkeypatch.setenv("EDGESPEC_BACKEND", backend)
    floats, *twins = quantized_twins()
    ours, blind = (error(values_of(each.experts)[2, :, 5::32], floats.experts.weight[2, :, 5::32]) for each in twins)
    assert ours < 0.7 * blind


def test_quantizing_follows_the_model_own_choices_and_skips_what_does_not_divide():
    module = nn.Module()
    module.plain, module.router, module.spared, module.lm_head = (nn.Linear(128, 4) for _ in range(4))
    module.odd, module.done = nn.Linear(50, 4), nn.QuantizedLinear(64, 4, bits=6)
    module.quant_predicate = lambda path, _: {"router": {"group_size": 64, "bits": 8}, "spared": False}.get(path, True)
    quantize(module, 4)
    bits = {name: layer.bits for name, layer in module.items() if "scales" in layer}
    assert bits == {"plain": 4, "router": 8, "lm_head": 6, "done": 6}


@pytest.mark.parametrize(
    ("bits", "expected"), [(3, [3, 4, 4, 5, 6]), (4, [4, 5, 5, 6, 6]), (5, [5, 6, 6, 6, 8]), (6, [6, 6, 6, 8, 8])]
)
def test_the_layers_that_lose_most_get_more_bits(tmp_path, bits, expected):
    layers = leaves(load(make_model(tmp_path, num_hidden_layers=3), bits))
    paths = ["1.mlp.up_proj", "1.self_attn.v_proj", "0.mlp.up_proj", "2.mlp.down_proj"]
    assert [layers[path].bits for path in (*(f"model.layers.{each}" for each in paths), "lm_head")] == expected


@pytest.mark.parametrize(
    ("embedding", "head"), [("wte", "lm_head"), ("tok_embeddings", "output"), ("embeddings", "embed_out")]
)
def test_the_embedding_and_the_head_get_more_bits_by_any_of_their_names(embedding, head):
    module = nn.Module()
    module[embedding], module[head] = nn.Embedding(8, 64), nn.Linear(64, 8)
    module.embed_tokens_per_layer = nn.Embedding(8, 64)  # which is half of a Gemma
    module.h = [{"up": nn.Linear(64, 8)} for _ in range(3)]
    bits = {path: layer.bits for path, layer in quantize(module, 3).items()}
    assert bits == {embedding: 6, head: 6, "embed_tokens_per_layer": 3, "h.0.up": 4, "h.1.up": 3, "h.2.up": 4}


@pytest.mark.parametrize(("kind", "bits"), [*zip(KINDS, [3, 4, 5, 6, 4, 5, 4], strict=True)])
def test_every_kind_of_model_is_calibrated_and_drafts_change_no_token(tmp_path, kind, bits):
    folder, prompt = make_model(tmp_path, kind), list(b"the cat sat on the mat")
    whole, rounded = (logits(load_model(str(folder), bits=each, progress=ignore), prompt) for each in (None, bits))
    nn.quantize(stock := load(folder), 64, bits)
    assert 0 < error(rounded, whole) < error(stock(mx.array([prompt]))[0], whole)
    with edgespec.load(folder, bits=bits, draft="none") as session:
        plain = session.sequence(prompt, max_tokens=12, temperature=0).run().tokens
        session.set_draft(Knowing(prompt + plain, "sometimes"))
        assert session.sequence(prompt, max_tokens=12, temperature=0, draft_tokens=3).run().tokens == plain


@on_both_backends
def test_the_same_bits_come_out_each_time_and_the_identity_follows_them(tmp_path, home, monkeypatch, backend):
    monkeypatch.setenv("EDGESPEC_BACKEND", backend)
    folder = make_model(tmp_path)

    def loaded(*, afresh):
        if afresh:
            shutil.rmtree(home / "cache" / "weights", ignore_errors=True)
        model = load_model(str(folder), bits=4, progress=ignore)
        return model.identity, logits(model, [1, 2, 3]).tolist()

    first = loaded(afresh=True)
    assert loaded(afresh=False) == loaded(afresh=True) == first
    write_tokenizer(folder, "Another opening. " + TEMPLATE)
    assert loaded(afresh=False) == first
    assert all(now != before for now, before in zip(loaded(afresh=True), first, strict=True))


@needs_kernels
def test_the_bits_do_not_depend_on_which_models_were_loaded_before(tmp_path, home, monkeypatch):
    """The first model of a family to be loaded changes mlx-lm's file for all later ones."""
    folder, identities = make_model(tmp_path, dtype=mx.bfloat16), set()
    monkeypatch.setattr(llama, "swiglu", activations.swiglu)
    for _ in range(2):
        shutil.rmtree(home / "cache" / "weights", ignore_errors=True)
        identities.add(load_model(str(folder), bits=4, progress=ignore).identity)
    assert len(identities) == 1


@on_both_backends
def test_float_weights_are_let_go_as_the_pass_goes_on(tmp_path, monkeypatch, backend):
    monkeypatch.setenv("EDGESPEC_BACKEND", backend)
    folder, held = make_model(tmp_path, num_hidden_layers=12), []
    gc.collect()
    before = mx.get_active_memory()
    load(folder, 4, report=lambda *_: held.append(mx.get_active_memory() - before))
    assert max(held) < 0.5 * (folder / "model.safetensors").stat().st_size


def test_layers_that_share_a_cache_are_calibrated_on_the_keys_in_it(tmp_path):
    """So the last layer's own matrix for keys, which a reply never uses, changes nothing."""
    modules = [load(family(tmp_path, "gemma3n")) for _ in range(2)]
    modules[1].layers[-1].self_attn.k_proj.weight *= -1
    for module in modules:
        quantize(module, 4, calibration)
    assert mx.array_equal(*(module.layers[-1].self_attn.o_proj.scales for module in modules))


def test_a_recurrence_does_not_hold_the_states_of_all_rows_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(rounding, "_CHUNK", 4096)  # so that a plain search takes less than the states
    module = load(make_model(tmp_path, "qwen3_5", intermediate_size=512, linear_value_head_dim=128))
    rows = [ids(64, seed).tolist() for seed in range(8)]
    every_state = 8 * 64 * (2 * 128 * 32 * 4)
    gc.collect()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    quantize(module, 4, lambda: rows)
    assert mx.get_peak_memory() - before < every_state / 2


@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="needs MLX to run on the CPU")
@pytest.mark.parametrize(("backend", "shape"), [pytest.param("cpu", (4, 128), marks=needs_kernels), ("mlx", (4, 64))])
def test_plain_mlx_on_a_cpu_reads_only_the_start_of_each_row(monkeypatch, backend, shape):
    monkeypatch.setenv("EDGESPEC_BACKEND", backend)
    quantize(module := Uneven(), 4, lambda: [ids(128, seed).tolist() for seed in range(4)])
    assert module.read == shape


@pytest.mark.parametrize("template", ["{{ messages[-1].content }}", "{{ '' }}"])
def test_a_template_that_drops_turns_does_not_shorten_the_text(tmp_path, template):
    write_tokenizer(folder := make_model(tmp_path), template)
    assert np.shape(calibration_tokens(Tokenizer(folder), 1024)) == (15, 256)


def test_the_text_is_the_same_on_any_day_and_needs_no_template(tmp_path):
    write_tokenizer(folder := make_model(tmp_path), "{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE)
    assert bytes(calibration_tokens(Tokenizer(folder), 2048)[0][:10]) == b"2026-01-01"
    write_tokenizer(folder, None)
    assert np.shape(calibration_tokens(Tokenizer(folder), 1024)) == (15, 256)
    assert np.shape(calibration_tokens(Tokenizer(folder), 100))[1] == 100


def test_a_load_that_is_cancelled_in_the_pass_keeps_nothing_and_the_next_is_whole(tmp_path, home):
    folder, reports = make_model(tmp_path), []

    def cancel(stage, done, total):
        if done > total / 2:
            raise CancelledError

    with pytest.raises(CancelledError):
        load(folder, 4, report=cancel)
    assert not list(home.glob("cache/weights/*"))
    load(folder, 4, report=lambda stage, done, total: reports.append(done / total))
    assert len(reports) == 16 and reports == sorted(set(reports)) and reports[-1] == 1


def test_a_chat_saved_with_older_weights_opens_and_rebuilds_its_cache(tmp_path, monkeypatch, notices):
    folder, file = make_model(tmp_path / "model"), tmp_path / "chat.edgespec"
    with monkeypatch.context() as older:
        older.setattr("edgespec.models.loading.quantizing.VERSION", 1)
        with edgespec.load(folder, bits=5, draft="none") as session:
            (chat := session.chat()).send("Hello", max_tokens=4)
            chat.save(file)
    with edgespec.load(folder, bits=5, draft="none") as session:
        resumed = session.resume(file)
        assert resumed.messages == chat.messages
        assert resumed.send("Again", max_tokens=4).stats.cached_tokens == 0
    assert ["must be read again" in sentence for sentence in notices()] == [True]


@needs_kernels
@pytest.mark.real
def test_calibration_halves_what_a_real_model_loses_at_four_bits():
    whole, calibrated = (load_model(SMOL, bits=bits, progress=ignore) for bits in (None, 4))
    quantize(blind := load(whole.folder), 4, patch=accelerate)
    tokens = whole.tokenizer.encode(shutil.copytree.__doc__)[:128]
    right = logits(whole, tokens)
    assert mean_kl(right, logits(calibrated, tokens)) < 0.5 * mean_kl(right, blind(mx.array([tokens]))[0])
