"""A rank holds only its share of the weights, and its caches follow rank 0's budget."""

import gc
import json
from pathlib import Path

import mlx.core as mx
import pytest

from edgespec import ModelError
from edgespec.models import memory
from edgespec.models.loading.gguf.folder import model_folder
from edgespec.models.loading.progress import ignore
from edgespec.models.model import load_model
from edgespec.models.patches.stage import Stage
from edgespec.models.split import loading
from edgespec.models.split.ring import Ring
from edgespec.models.split.sharing import share_layers
from tests.gguf_files import llama_tensors, write_llama
from tests.ranks import ONE_THREAD, on_ranks, rank, split
from tests.session.test_memory import WIDE

GB = 2**30
USABLE = 6 * 2**20  # of the last rank's memory


def test_layers_follow_the_memories_and_a_model_too_big_for_all_is_refused(tiny):
    folder = tiny(num_hidden_layers=12)
    shares = share_layers("it", folder, None, [GB, 2 * GB, GB])
    assert [len(share.layers) for share in shares] == [2, 7, 3]  # the embedding and the head weigh as one more
    weights = sum(share.nbytes for share in shares)
    assert weights == load_model(str(folder), progress=ignore).nbytes
    with pytest.raises(ModelError, match="between them"):
        share_layers("it", folder, None, [weights // 2] * 2)
    with pytest.raises(ModelError, match="too few for 13 ranks"):
        share_layers("it", folder, None, [GB] * 13)


@pytest.mark.parametrize("source", ["floats", "quantized at loading", "GGUF"])
def test_a_stage_never_holds_the_weights_of_the_others(tiny, tmp_path, monkeypatch, source):
    monkeypatch.setenv("EDGESPEC_BACKEND", "mlx")  # which maps no file in huge pages
    folder, bits = tiny(num_hidden_layers=32), 8 if source == "quantized at loading" else None
    if source == "GGUF":
        tensors = llama_tensors(width=128).items()
        deep = {name.replace("blk.0", f"blk.{layer}"): each for name, each in tensors for layer in range(32)}
        folder = model_folder(write_llama(tmp_path / "model.gguf", deep, {"llama.block_count": 32}))
    gc.collect()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    stage = load_model(str(folder), bits=bits, stage=Stage(range(24, 32)), progress=ignore)
    assert stage.nbytes <= mx.get_peak_memory() - before < 2 * stage.nbytes
    assert stage.nbytes < 0.25 * load_model(str(folder), bits=bits, progress=ignore).nbytes


def test_calibration_lets_go_of_the_layers_that_it_passes_on_the_way_to_a_stage(tiny):
    folder, held = tiny(num_hidden_layers=16, max_position_embeddings=16), []

    def watch(step):
        if step.stage == "quantize":
            held.append(mx.get_active_memory())

    stage = load_model(str(folder), bits=4, stage=Stage(range(12, 16)), progress=watch)
    first, twelfth = held[8], held[8 + 11 * 7]  # at the same one of a layer's seven matrices
    assert twelfth - first < stage.nbytes / 2


def crowded(folder, report):
    """The last rank has most of the layers and little room. It reports what it holds after each pass."""
    held, send = [], Ring.send

    def noted(ring, frame):
        send(ring, frame)
        if frame.info.get("action") == "run":
            held.append(mx.get_active_memory())

    loading.total_memory = lambda: (GB, 3 * GB)[rank()]
    if rank():
        loading.usable_memory, Ring.send = lambda: 2 * USABLE, noted  # the ranks of one machine share it
    for session in split(folder, draft="none"):
        for text in ("z", *(letter * 120 for letter in "abcdefgh"), None, "z"):
            if text:
                session.submit(text, raw=True, max_tokens=1).result()
            else:
                memory.evict_all()
    if rank():
        Path(report).write_text(json.dumps(held))
    else:
        assert mx.get_active_memory() < 1000, "a closed session holds its weights"
    for session in split(folder, draft="none", disk_cache_gb=1, prefix_cache_bytes=0):
        return with_no_room_to_gather(session, Path(report).parent)
    return None


def with_no_room_to_gather(session, scratch):
    """The rows found cached: from a file and from the disk, with room and without.

    Then those in a file saved without room, and in one saved later, when the weights take all the usable memory.
    """

    def cached(name):
        with session.resume_sequence(scratch / name) as resumed:
            return resumed.reply.stats.cached_tokens

    def from_disk():
        session._engine.scheduler.disk.writer.flush()
        return session.submit("y" * 41, raw=True, max_tokens=1).result().stats.cached_tokens

    sequence = session.sequence("y" * 41, max_tokens=1)
    sequence.run()
    sequence.save(scratch / "whole")
    found = [cached("whole"), from_disk()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("edgespec.models.split.cache.usable_memory", lambda: 0)
        sequence.save(scratch / "text")
        found += [cached("whole"), from_disk()]
        patch.setattr(memory, "weight_bytes", lambda: GB)
        patch.setattr(memory, "held_bytes", lambda: GB + mx.get_active_memory())
        patch.setattr("edgespec.models.split.cache.usable_memory", lambda: GB)
        sequence.save(scratch / "tight")
    return [*found, cached("text"), cached("tight")]


def test_every_rank_stays_within_its_memory_and_the_others_free_what_rank_0_does(tiny, tmp_path):
    folder = tiny("gemma3", num_hidden_layers=8, **WIDE)
    whole = load_model(str(folder), progress=ignore)  # which also keeps the tokenizer for the ranks
    cached = on_ranks(2, crowded, folder, tmp_path / "held.json", environments=[ONE_THREAD] * 2)
    first, *between, last = json.loads((tmp_path / "held.json").read_text())
    assert 0.5 * USABLE < max(between) < USABLE + whole.nbytes / 4  # it has a quarter more than half the weights
    assert last == pytest.approx(first, abs=1000)
    assert cached == [41, 40, 0, 0, 0, 41]
