"""What caches and weights say that they cost, against what MLX's allocator counts."""

import gc
from collections import deque

import mlx.core as mx
import pytest
from PIL import Image

import edgespec
from edgespec.models.memory import HostBytes, evict_all
from edgespec.models.model import load_model
from edgespec.models.protocols import ROUND_ROWS, Rows
from edgespec.pictures import Picture
from tests.models.kernels import ids
from tests.models.test_families import FAMILIES
from tests.seeing import FAMILIES as SEEING, drawing, make_seeing_model, saved
from tests.tiny import WIDTH, make_model

SMALL = 4096  # bytes of counters, flags and alignment, which have no price
UNCOPIED = 2**15  # bytes that two layers' slices may keep alive, and often do not
CHUNKED = {  # Llama 4, whose cache is of a kind that edgespec does not know, and grows
    **dict.fromkeys(("hidden_size", "intermediate_size", "intermediate_size_mlp"), 64),
    **dict.fromkeys(("attention_chunk_size", "max_position_embeddings"), 2048),
    **dict.fromkeys(("num_attention_heads", "num_local_experts"), 2),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok", "interleave_moe_layer_step"), 1),
    "model_type": "llama4_text",
    "num_hidden_layers": 4,
    "head_dim": 32,
    "vocab_size": WIDTH,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "rope_scaling": None,
    "attention_bias": False,
    "use_qk_norm": False,
}
JAMBA = {"model_type": "jamba", "mamba_d_conv": 4, "mamba_d_state": 16, "mamba_expand": 2} | {
    **dict.fromkeys(("attn_layer_period", "expert_layer_period", "num_experts"), 2),
    **dict.fromkeys(("attn_layer_offset", "expert_layer_offset", "num_experts_per_tok"), 1),
}
KINDS = {
    "full": {"kind": "llama"},
    "window": {"kind": "gemma3", "sliding_window": 200},
    "delta": {"kind": "qwen3_5"},
    "convolution": {"kind": "lfm2"},
    "state space": {"model_type": "falcon_h1", **FAMILIES["falcon_h1"]},
    "snapshot": {"kind": "mamba2", "state_size": 128},
}
each_kind = pytest.mark.parametrize("kind", KINDS)
pytestmark = pytest.mark.usefixtures("either_backend")


@pytest.fixture(autouse=True)
def no_reuse():
    """MLX may hand out a freed buffer that is larger than was asked for."""
    before = mx.set_cache_limit(0)
    mx.clear_cache()
    yield
    mx.set_cache_limit(before)


@pytest.fixture
def load(tiny):
    return lambda kind, **options: load_model(str(tiny(**KINDS[kind])), progress=lambda _: None, **options)


def used():
    gc.collect()
    mx.eval(mx.zeros(1))  # the stream lets go of a pass's buffers only when it has other work
    mx.synchronize()
    return mx.get_active_memory()


def prefill(model, cache, rows):
    while count := min(model.prompt_step, rows - cache.length):
        model.runner.run([Rows(ids(count), cache, 0, prefill=True)])
        mx.eval(cache.arrays())
    return cache


@each_kind
@pytest.mark.parametrize("kv_bits", [None, 4])
def test_a_new_cache_costs_nearly_what_it_says_and_no_more(load, kind, kv_bits):
    model = load(kind, kv_bits=kv_bits)
    cache, marks, before = model.runner.new_cache(), deque(maxlen=2), used()
    price, gains = cache.bytes_for(900), []
    prefill(model, cache, 900 - 3 * ROUND_ROWS)
    gains.append(used() - before)
    for _ in range(3):
        marks.append(cache.mark(brief=True))
        model.runner.run([Rows(ids(ROUND_ROWS), cache, 0)])
        mx.eval(cache.arrays())
        gains.append(used() - before)
    assert 0.65 * price < max(gains) <= price + SMALL


@each_kind
def test_each_round_stays_within_its_price(load, kind):
    model = load(kind)
    cache, marks, prices = prefill(model, model.runner.new_cache(), 230), deque(maxlen=2), []
    for count, kept in [(1, 1), (9, 4), (ROUND_ROWS, ROUND_ROWS), (1, 1), (ROUND_ROWS, 1)] * 2:
        before, price = used(), cache.bytes_for(cache.length + count)
        marks.append(cache.mark(brief=True))
        model.runner.run([Rows(ids(count), cache, 0)])
        mx.eval(cache.arrays())
        assert used() - before <= price + SMALL
        cache.restore(marks[-1], kept)
        prices.append(price)
    assert (0 in prices) == (kind in ("full", "window"))


@each_kind
@pytest.mark.parametrize("kv_bits", [None, 8])
@pytest.mark.parametrize("drops_source", [False, True])
def test_a_fork_pays_for_a_copy_only_while_its_source_lives(load, kind, kv_bits, drops_source):
    model = load(kind, kv_bits=kv_bits)
    sources = [prefill(model, model.runner.new_cache(), 700)]
    fork = sources[0].fork()
    if drops_source:
        sources.clear()
        assert kind != "full" or fork.bytes_for(710) < model.runner.new_cache().bytes_for(710) / 2
    before, price = used(), fork.bytes_for(710)
    prefill(model, fork, 710)
    assert used() - before <= price + SMALL


def test_a_source_pays_for_no_copy_once_its_fork_has_made_one(load):
    model = load("full")
    source = prefill(model, model.runner.new_cache(), 700)
    fork = prefill(model, source.fork(), 710)
    before, price = used(), source.bytes_for(701)
    prefill(model, source, 701)
    assert used() - before - SMALL <= price < fork.bytes_for(1400) / 5


@each_kind
def test_a_full_mark_keeps_no_more_alive_than_it_says(load, kind):
    model = load(kind)
    cache = prefill(model, model.runner.new_cache(), 300)
    price, mark = cache.mark_bytes, cache.mark()
    mx.eval(mark.arrays)
    prefill(model, cache, 800)
    with_mark = used()
    del mark
    assert 0.7 * price - UNCOPIED <= with_mark - used() <= price + SMALL
    assert (price == 0) == cache.trimmable


@pytest.mark.parametrize("bits", [None, 4])
def test_a_model_weighs_what_mlx_counts(tiny, bits):
    folder = str(tiny(hidden_size=256, intermediate_size=512))
    for _ in ("quantized here", "read from the cache"):
        before = used()
        model = load_model(folder, bits=bits, progress=lambda _: None)
        assert model.nbytes == pytest.approx(used() - before, rel=0.05)
        del model


@pytest.mark.parametrize("family", SEEING)
def test_a_tower_is_counted_before_it_is_loaded(tmp_path, family):
    folder, before = make_seeing_model(tmp_path, family), used()
    model = load_model(str(folder), progress=lambda _: None)
    without_tower = used() - before
    unreserved = HostBytes.total
    span = model.vision.spans(Picture.read(saved(drawing())), 1)[1]
    assert HostBytes.total - unreserved == pytest.approx(model.nbytes - without_tower, rel=0.05)
    rows = span.embed()
    assert HostBytes.total == unreserved
    assert without_tower < model.nbytes == pytest.approx(used() - before - rows.nbytes, rel=0.05)


def test_the_embeddings_of_earlier_pictures_give_way(tmp_path):
    session = edgespec.load(make_seeing_model(tmp_path, next(iter(SEEING))), draft="none", prefix_cache_bytes=0)
    for colour in ("red", "blue"):
        with session.chat(max_tokens=1) as chat:
            chat.send("What?", images=[saved(Image.new("RGB", (64, 64), colour))])
    held = used()
    assert evict_all() and used() < held


def test_a_state_that_is_a_slice_of_every_row_s_state_does_not_keep_them(tmp_path):
    model = load_model(str(make_model(tmp_path, **JAMBA)), progress=lambda _: None)
    cache, before = model.runner.new_cache(), used()
    price = cache.bytes_for(ROUND_ROWS)
    model.runner.run([Rows(mx.ones(ROUND_ROWS, mx.int32), cache, 0)])
    mx.eval(cache.arrays())
    assert 0 < used() - before <= price


def test_a_cache_of_an_unknown_kind_is_priced_as_it_grows(tmp_path):
    model = load_model(str(make_model(tmp_path, model_type="llama4", text_config=CHUNKED)), progress=lambda _: None)
    cache, marks, before = model.runner.new_cache(), deque(maxlen=2), used()
    price = cache.bytes_for(1500)
    for rows in range(100, 1501, 100):
        marks.append(cache.mark(brief=True))
        prefill(model, cache, rows)
    assert 0.65 * price < used() - before <= price
