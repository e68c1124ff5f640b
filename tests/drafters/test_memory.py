"""What drafters say that they will hold, against what MLX and Python then count."""

import gc
import tracemalloc

import mlx.core as mx
import pytest

import edgespec
from edgespec.drafters.choosing import load_drafters
from edgespec.drafters.ngram import NgramDrafter
from edgespec.drafters.protocol import Context
from edgespec.drafters.trained import drafter as trained
from edgespec.models import memory
from edgespec.models.caches.features import Features
from edgespec.models.loading.progress import ignore
from edgespec.models.model import load_model
from edgespec.models.prompt import Prompt
from edgespec.models.protocols import Rows
from tests.drafters.test_ngram import Paper
from tests.drafters.test_translated import make_twin
from tests.oracle.harness import FIXTURES, Case, target_folder

TOKENS = [(7 * index + index // 11) % 30 + 33 for index in range(2000)]
SCALARS = 64  # bytes of the constants that MLX keeps with a compiled function
TRAINED = {
    "assistant": "gemma",
    "dflash": "dense",
    "dflash2": "dense",
    "dspark-deepseek": "deepseek-v41",
    "eagle3-authors": "deep",
    "mtp-chained": "glm-chained",
    "mtp-deepseek_v3": "deepseek",
}


@pytest.fixture(autouse=True)
def exact_buffers():
    """MLX's pool may hand out a buffer that is some pages larger than was asked for."""
    gc.collect()
    limit = mx.set_cache_limit(0)
    mx.clear_cache()
    yield
    mx.set_cache_limit(limit)


class Writer:
    room = 8

    def draw(self, logits, ids=None, confidence=None):
        self.room = max(0, self.room - len(logits))
        mx.eval(logits)
        return mx.full(len(logits), 40, mx.int32)

    def guess(self, logits, ids, after):
        mx.eval(logits)
        return 40, 1.0

    def wants_more(self, confidence):
        return len(confidence) < self.room

    def copy(self, tokens, confidence):
        pass


def used():
    gc.collect(1)
    mx.synchronize()
    return memory.held_bytes()


def loaded(folder, name):
    target = load_model(str(folder), progress=ignore)
    before = used()
    (drafter,) = load_drafters(str(name), target, None, ignore).values()
    return target, drafter, used() - before


def prices_and_gains(target, drafter, lengths):
    """Of a state that drafts at each length. At the last it has just been forked, and the fork drafts too."""
    state, cache, features, found = drafter.begin(), target.runner.new_cache(), Features(), []
    prompt = Prompt.of(TOKENS[: lengths[0]])
    for length in lengths:
        start = cache.length
        rows = target.runner.run([Rows(mx.array(TOKENS[start : length - 1]), cache, 0)], drafter.taps).features
        mx.eval(cache.arrays(), [] if rows is None else rows)
        if rows is not None:
            features.write(start, rows)
        states = [state, state.fork(), state.fork()] if length == lengths[-1] else [state]
        for each in states[:2]:
            price, before = each.bytes_for(length), used()
            each.propose(Context(TOKENS[:length], features, cache, prompt), Writer())
            each.accept(0)
            found.append((price, used() - before))
    return found


@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_drafter_counts_its_weights_and_prices_its_rows(name, tmp_path):
    target, drafter, gained = loaded(*Case(FIXTURES / name, TRAINED[name]).prepare(tmp_path))
    assert drafter.nbytes == pytest.approx(gained, rel=0.05)
    found = prices_and_gains(target, drafter, [200, 201, 254, 300, 301])
    assert [(price, gain) for price, gain in found if gain > price + SCALARS] == []
    price, gain = found[0]
    assert price <= 2.5 * gain


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("translated", [False, True])
def test_a_draft_model_counts_its_weights_and_prices_its_rows(tiny, tmp_path, either_backend, kind, translated):
    target, drafter, gained = loaded(tiny(), make_twin(tmp_path, kind) if translated else tiny(kind))
    assert drafter.nbytes == pytest.approx(gained, rel=0.05)
    found = prices_and_gains(target, drafter, [200, 201, 254, 1900, 1901])
    assert [(price, gain) for price, gain in found if gain > price + SCALARS] == []
    assert found[0][1] > 0


@pytest.mark.parametrize("translated", [False, True])
@pytest.mark.parametrize(("length", "borrowing", "apart"), [(250, 300, 450), (900, 1000, 1100)])
def test_sequences_borrow_rows_within_their_price_and_only_within_a_scope(
    tiny, tmp_path, monkeypatch, either_backend, translated, length, borrowing, apart
):
    monkeypatch.setattr("edgespec.drafters.cache._MOST_READ", 2000)  # so that no text is skipped
    _, drafter, _ = loaded(tiny(), make_twin(tmp_path) if translated else tiny())
    runner, passes = drafter.model.runner, []
    run = runner.run
    monkeypatch.setattr(runner, "run", lambda batch: passes.extend(rows.tokens.size for rows in batch) or run(batch))

    def rows_read(*scopes):
        passes.clear()
        states, texts = [drafter.begin(), drafter.begin()], [TOKENS[:length], [*TOKENS[:200], 34, 34]]
        contexts = [Context(ids, None, None, Prompt.of(ids), scope=own) for ids, own in zip(texts, scopes, strict=True)]
        price, before = sum(state.bytes_for(len(ids)) for state, ids in zip(states, texts, strict=True)), used()
        drafter.propose_all(states, contexts, [Writer(), Writer()])
        assert 0 < used() - before <= price
        return sum(passes)

    assert rows_read("app", "app") < borrowing < apart < rows_read("app", "server")


def test_n_grams_count_their_table_and_their_text_for_as_long_as_they_live():
    before, tokens = used(), [70_000 + token for token in TOKENS] * 10
    drafter = NgramDrafter(shared_bytes=1_000_000)
    assert used() - before == 1_000_000
    state, context = drafter.begin(), Context(tokens, None, None, Prompt.of(tokens))
    price = state.bytes_for(len(context.prompt))
    tracemalloc.start()
    state.propose(context, Paper(0))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0.95 * held < used() - before - 1_000_000 <= price < 5 * len(tokens)
    del drafter, state
    assert used() == before


def test_a_trained_drafter_makes_room_for_its_weights_or_is_refused(tmp_path, monkeypatch):
    class Hoard:
        def __init__(self):
            self.held = [mx.zeros(2**20), mx.zeros(2**20)]
            mx.eval(self.held)

        def evict_prefix(self):
            return bool(self.held) and self.held.pop() is not None

        evict_idle, weight_bytes = evict_prefix, 0

    target = load_model(target_folder("dense", tmp_path), progress=ignore)
    monkeypatch.setattr(memory, "_tenants", [])
    memory.add_tenant(hoard := Hoard())
    limit = used()
    monkeypatch.setattr(trained, "usable_memory", lambda: limit)
    assert load_drafters(FIXTURES / "dflash", target, None, ignore)
    assert len(hoard.held) == 1
    monkeypatch.setattr(trained, "usable_memory", lambda: 0)
    assert load_drafters(FIXTURES / "dflash", target, None, ignore)  # as beside a model that passes a GPU's working set
    monkeypatch.setattr("edgespec.models.model.total_memory", lambda: 0)
    with pytest.raises(edgespec.ModelError, match="this machine has"):
        load_drafters(FIXTURES / "dflash", target, None, ignore)
