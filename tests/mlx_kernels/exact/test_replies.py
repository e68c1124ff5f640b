"""On a device that rounds by the number of rows, exact rows keep a reply the same however it is run."""

import mlx.core as mx
import pytest

import edgespec
from edgespec.mlx_kernels.backend import native_problem
from edgespec.models import memory
from edgespec.models.model import Model

PROMPTS = ["12 + 345 - 6789 = -6432", "1?", "12 + 345 - 6789 = 0."]  # whose bytes are all below 64
SETTINGS = {"max_tokens": 7, "temperature": 1, "seed": 3, "logprobs": 0}


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_a_drafter_a_batch_and_a_shared_prefix_change_no_bit(small, uneven, monkeypatch, kind):
    monkeypatch.setattr(Model, "prompt_step", 8)

    def replies(exact, prompts=PROMPTS, together=False, **options):
        with edgespec.load(small(kind), exact=exact, **{"draft": "none", "prefix_cache_bytes": 0} | options) as session:
            groups = [prompts] if together else [[prompt] for prompt in prompts]
            return [
                reply for group in groups for reply in session.generate(group, raw=True, draft_tokens=4, **SETTINGS)
            ]

    def logprobs(replies):
        return [reply.logprobs for reply in replies]

    plain = replies(True)
    drafted, shared = replies(True, draft=small(kind), together=True), replies(True, prefix_cache_bytes=10**6)
    assert logprobs(drafted) == logprobs(shared) == logprobs(plain)
    assert drafted[0].stats.accepted and plain[0].stats.exact
    assert shared[2].stats.cached_tokens == 16 or kind != "llama"

    fast = replies(False, PROMPTS[:1])
    assert logprobs(replies(False, PROMPTS[:1], draft=small(kind))) != logprobs(fast) and not fast[0].stats.exact


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
@pytest.mark.parametrize("resumed", [False, True])
def test_a_cache_that_is_dropped_is_rebuilt_with_the_same_bits(small, uneven, monkeypatch, tmp_path, kind, resumed):
    monkeypatch.setattr(Model, "prompt_step", 8)

    def logprobs(evict):
        with edgespec.load(small(kind), exact=True, draft="none") as session:
            sequence = session.sequence(PROMPTS[0], **SETTINGS)
            sequence.run()
            session.submit({"prompt": [*sequence.tokens, 1, 2]}, raw=True, max_tokens=1).result()
            if resumed:
                sequence.save(tmp_path / "saved.edgespec")
                sequence = session.resume_sequence(tmp_path / "saved.edgespec")
            sequence.restart([*sequence.tokens, 1, 2, 3], **SETTINGS)
            while not sequence.finished:
                if session.advance([sequence])[0][0].token is not None and len(sequence.reply.tokens) == 3:
                    assert evict()
            return sequence.reply.logprobs

    assert logprobs(memory.evict_all) == logprobs(lambda: True)


def test_a_saved_sequence_goes_on_with_the_same_bits_and_other_methods_rebuild_it(small, uneven, tmp_path, notices):
    session, file = edgespec.load(small("gemma3"), exact=True, draft="none"), tmp_path / "saved.edgespec"
    sequence = session.sequence(PROMPTS[0], **SETTINGS)
    for _ in range(3):
        session.advance([sequence])
    sequence.save(file)
    assert session.resume_sequence(file).run().logprobs == sequence.run().logprobs and not notices()
    edgespec.load(small("gemma3"), exact=False, draft="none").resume_sequence(file)
    assert len(notices()) == 1


def test_a_family_that_the_native_kernels_do_not_vouch_for_can_be_checked(small, monkeypatch):
    if native_problem():
        pytest.skip(native_problem())
    monkeypatch.setenv("EDGESPEC_BACKEND", "cpu")
    folder = small(model_type="phi3")
    assert (edgespec.load(folder).exact, edgespec.load(folder, exact=True).exact) == (False, True)
    assert edgespec.load(small(), exact=False).exact


def test_a_value_that_is_no_bool_is_refused(tiny):
    with pytest.raises(edgespec.InputError, match="exact must be True, False or None, not 'no'"):
        edgespec.load(tiny(), exact="no")


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_reading_ahead_changes_no_bit(tiny, uneven, monkeypatch, kind):
    monkeypatch.setattr(Model, "prompt_step", 8)
    folder = tiny(kind, dtype=mx.bfloat16, num_hidden_layers=1 if kind == "llama" else 2, intermediate_size=64)
    typed = ["one two three four five six", "one two three for five sixty seven"]
    settings = SETTINGS | {"max_tokens": 3, "logit_bias": dict.fromkeys(b"abcd", 20)}

    def replies(drafts):
        chat = session.chat(**settings)
        for sent in ("one two three for five sixty seven", "one two three for a change"):
            for text in drafts:
                while chat.read_ahead(text):
                    pass
            yield chat.send(sent)

    with edgespec.load(folder, exact=True, draft="none", prefix_cache_bytes=0) as session:
        early, late = list(replies(typed)), list(replies([]))
    assert [reply.logprobs for reply in early] == [reply.logprobs for reply in late]
    assert early[0].stats.cached_tokens == 32
    assert early[1].stats.cached_tokens > late[1].stats.cached_tokens or kind != "llama"
