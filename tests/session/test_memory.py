"""One budget holds weights and every cache. What does not fit waits, is rebuilt, or ends with a clear error."""

import gc
import random
from itertools import islice

import pytest

import edgespec
from edgespec import InputError, MemoryLimitError
from edgespec.models import memory
from tests.session.test_scheduler import KINDS, alone

LETTERS = {"temperature": 1, "logit_bias": dict.fromkeys(range(97, 123), 50)}  # so that text and tokens agree
WIDE = {"num_attention_heads": 4, "num_key_value_heads": 4}  # 2 KB a row, in two layers of float32
ROW = 2048


def squeeze(session, spare):
    """Leave a session `spare` bytes beyond what the process holds now, without any cache."""
    gc.collect()
    memory.evict_all()
    session._engine.scheduler.budget_bytes = memory.held_bytes() + int(spare)


def price(session, rows):
    with session.sequence([1]) as probe:
        return probe._handle.state.caches.whole_bytes(rows)


def finish(session, jobs):
    """The jobs' replies, and the activity at each of their chunks."""
    seen = [session.activity for job in jobs for _ in job]
    assert all(each.used_bytes <= each.budget_bytes for each in seen)
    return [job.result() for job in jobs], seen


def test_replies_that_outgrow_the_budget_take_turns_and_give_the_same_tokens(tiny, either_backend, notices):
    session, settings = edgespec.load(tiny(**WIDE), draft="none"), LETTERS | {"max_tokens": 205, "seed": 1}
    squeeze(session, 3.05 * price(session, 251))
    prompts = [letter * 121 for letter in "abcd"]
    replies, seen = finish(session, [session.submit(prompt, raw=True, **settings) for prompt in prompts])
    assert (seen[0].running, seen[0].paused) == (3, 1)
    assert ["KV cache was dropped" in notice for notice in notices()] == [True]
    unhindered = edgespec.load(tiny(**WIDE), draft="none").generate(prompts, raw=True, **settings)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in unhindered]
    assert [(reply.stats.cached_tokens, reply.stats.generated_tokens) for reply in replies] == [(0, 205)] * 4


def test_the_prefix_cache_goes_before_idle_chats_and_those_before_running_replies(tiny):
    session = edgespec.load(tiny(**WIDE), draft="none")
    squeeze(session, 3.3 * price(session, 512))
    older, newer = (session.chat(max_tokens=1, **LETTERS) for _ in "12")
    older.send("o" * 450), newer.send("n" * 450)
    session.submit("p" * 450, raw=True, max_tokens=1).result()
    assert session.activity.prefix_cache_bytes
    jobs = [session.submit(letter * 450, raw=True, max_tokens=40, **LETTERS) for letter in "ab"]
    next(jobs[0])
    assert (session.activity.prefix_cache_bytes, session.activity.running) == (0, 2)
    finish(session, jobs)
    assert [chat.send("?").stats.cached_tokens > 450 for chat in (newer, older)] == [True, False]


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_a_prompt_that_takes_most_of_the_memory_stays_cached_beside_a_short_request(tiny, either_backend, kind):
    session = edgespec.load(tiny(kind, **WIDE), draft="none")
    squeeze(session, price(session, 1800) + price(session, 200))
    first = [{"role": "user", "content": "x" * 1500}]
    reply = session.submit({"messages": first}, max_tokens=4, **LETTERS).result()
    title = session.submit("x" * 40 + " Title?", max_tokens=40, **LETTERS)
    next(title)
    more = [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "Go on."}]
    (_, turn), _ = finish(session, [title, session.submit({"messages": first + more}, max_tokens=4)])
    assert turn.stats.cached_tokens > 1500


def test_a_sequence_that_cannot_fit_alone_ends_with_an_error_and_keeps_its_text(tiny, either_backend):
    session = edgespec.load(tiny(**WIDE), draft="none")
    squeeze(session, 1.1 * price(session, 256))
    chat, settings = session.chat(), LETTERS | {"max_tokens": 400, "seed": 1}
    with pytest.raises(MemoryLimitError, match=r"needs .* MB more than the .* MB that edgespec may use") as failure:
        chat.send("Hi", **settings)
    kept = chat.messages[-1].content
    assert len(kept) > 50 and failure.value.text == kept
    _, error = session.generate([{"prompt": "Hi", "max_tokens": 3}, "Hi"], return_errors=True, **settings)
    assert error.text[:50] == kept[:50]
    squeeze(session, 10**8)
    list(chat.continue_reply(max_tokens=400 - len(kept)))
    assert [list(chat.messages[-1].tokens)] == alone(tiny(**WIDE), ["Hi"], **settings)


def test_the_context_is_what_fits_beside_the_weights_of_target_and_drafter(tiny, either_backend, monkeypatch, notices):
    folder = tiny(**WIDE, max_position_embeddings=10**5)
    with edgespec.load(folder, draft="none"):
        usable = int(1.2 * memory.weight_bytes()) + 3000 * ROW
        room = usable - memory.weight_bytes()
    monkeypatch.setattr("edgespec.session.engine.usable_memory", lambda: usable)
    session = edgespec.load(folder, draft="none")
    context = session.context_length
    assert price(session, context) <= room < 1.1 * price(session, context + 256)
    assert [f"The context is {context:,} tokens, not 100,000" in notice for notice in notices()] == [True]
    with pytest.raises(InputError, match=f"the context holds {context:,}"):
        session.submit("x" * context, raw=True)
    session.set_draft(tiny(**WIDE))
    assert session.context_length < context
    session.set_draft("none")
    assert session.context_length == context


def test_a_reply_that_fills_the_context_that_was_told_fits(tiny, either_backend, monkeypatch):
    gc.collect()
    memory.evict_all()
    monkeypatch.setattr("edgespec.models.memory.weight_bytes", memory.held_bytes)
    monkeypatch.setattr("edgespec.session.engine.usable_memory", lambda: memory.held_bytes() + 2 * 2**20)
    monkeypatch.setattr("edgespec.session.engine._LEAST_CACHE_SHARE", 0)
    session = edgespec.load(tiny(**WIDE), draft="ngram")
    assert 256 < session.context_length < 1024
    (reply,), _ = finish(session, [session.submit("x" * (session.context_length - 70), raw=True, **LETTERS)])
    assert (reply.finish_reason, len(reply.tokens)) == ("length", 70)


def test_a_context_can_be_asked_for_up_to_the_models_own(tiny, notices):
    session = edgespec.load(tiny(), context=30)
    assert (session.context_length, len(session.sequence("ab", **LETTERS).run().tokens), notices()) == (30, 28, [])
    assert edgespec.load(tiny(), context=5000).context_length == 2048
    assert ["not 5,000" in notice for notice in notices()] == [True]
    for wrong in (0, 1, "8k", 2.5):
        with pytest.raises(InputError, match="context must be a whole number"):
            edgespec.load(tiny(), context=wrong)


def test_sessions_share_the_budget_and_one_takes_the_idle_memory_of_another(tiny):
    first, second = (edgespec.load(tiny(**WIDE), draft="none") for _ in "12")
    squeeze(second, 1.5 * price(second, 1024))
    chat = first.chat(max_tokens=1, **LETTERS)
    chat.send("x" * 900)
    finish(second, [second.submit("y" * 900, raw=True, max_tokens=1)])
    assert chat.send("?").stats.cached_tokens == 0


def test_a_saved_cache_that_does_not_fit_is_not_read(tiny, tmp_path, notices):
    session = edgespec.load(tiny(**WIDE), draft="none", prefix_cache_bytes=0)
    with session.chat(max_tokens=1) as chat:
        chat.send("x" * 900)
        chat.save(tmp_path / "long.edgespec")
    squeeze(session, price(session, 256))
    assert session.resume(tmp_path / "long.edgespec").messages == chat.messages
    assert memory.held_bytes() <= session.activity.budget_bytes
    assert ["does not fit in the memory" in notice for notice in notices()] == [True]


def test_the_prefix_cache_keeps_only_its_latest_while_the_machine_is_short_of_memory(tiny, monkeypatch):
    session = edgespec.load(tiny(), draft="none")
    monkeypatch.setattr("edgespec.session.scheduling.prefix_cache.memory_shortfall", lambda: 2**30)
    replies = [session.submit(letter * 100, raw=True, max_tokens=1).result() for letter in "abba"]
    assert [reply.stats.cached_tokens for reply in replies] == [0, 0, 99, 0]


def test_beams_take_turns_when_they_do_not_fit_together(tiny, either_backend, notices):
    session = edgespec.load(tiny("qwen3_5", **WIDE), draft="none", prefix_cache_bytes=0)
    whole = session.beam_search("x" * 20, beams=4, raw=True, max_tokens=4)
    squeeze(session, 1.5 * price(session, 64))
    squeezed = session.beam_search("x" * 20, beams=4, raw=True, max_tokens=4)
    assert [beam.tokens for beam in squeezed] == [beam.tokens for beam in whole]
    assert any("KV cache was dropped" in notice for notice in notices())


class Crowd:
    """Random users of one session. `said` gains each reply's prompt, settings, tokens, and whether it is whole."""

    def __init__(self, session, drafts, seed):
        self.session, self.drafts, self.random = session, drafts, random.Random(seed)
        self.jobs, self.chats, self.sequences, self.said = [], [], [], []

    def settings(self):
        drawn = {"seed": self.random.randrange(99), "draft_tokens": self.random.choice([None, 0, 3])}
        return LETTERS | drawn | {"max_tokens": self.random.randint(1, 14)}

    def text(self):
        return "shared " * self.random.choice([0, 10]) + self.random.choice("xyz") * self.random.choice([1, 50, 170])

    def check(self):
        assert self.session.memory_bytes <= memory.held_bytes() <= self.session.activity.budget_bytes

    def read(self, chunks, most=None):
        """Far fewer steps than this bound serve every request that can be ahead of these chunks."""
        for count, _ in enumerate(islice(chunks, most)):
            assert count < 2000, "it starves"
            self.check()

    def submit(self):
        for _ in range(self.random.randint(1, 4)):
            prompt, settings = list(self.text().encode()), self.settings()
            self.jobs.append((self.session.submit({"prompt": prompt}, raw=True, **settings), prompt, settings))

    def read_a_job(self):
        for job, _, _ in self.random.sample(self.jobs, min(1, len(self.jobs))):
            self.read(job, self.random.randint(1, 8))

    def cancel_a_job(self):
        for job, _, _ in self.jobs[-1:]:
            job.cancel()

    def chat(self):
        short = [chat for chat in self.chats if chat.context_tokens < 120]
        chat = self.random.choice([*short, self.session.chat()])
        self.chats.append(chat.branch() if self.random.random() < 0.3 else chat)
        settings = self.settings()
        stream = chat.stream(self.text()[:150], **settings)
        for _ in range(self.random.choice([2, 20])):
            self.read(stream, 2)
            if self.random.random() < 0.1:
                self.read_a_job()
        stream.close()
        tokens, reply = chat._sequence.state.tokens, chat.messages[-1]
        self.said.append((tokens[: len(tokens) - len(reply.tokens)], settings, list(reply.tokens), reply.finish_reason))

    def leave_a_chat(self):
        if self.chats:
            chat = self.chats.pop(self.random.randrange(len(self.chats)))
            if self.random.random() < 0.5:
                chat.close()

    def advance_sequences(self):
        forks = [sequence.fork() for sequence in self.sequences[-1:] if not sequence.finished]
        self.sequences += forks or [self.session.sequence(self.text(), **self.settings())]
        for _ in range(3):
            self.session.advance(self.sequences)
            self.check()

    def take_a_round_by_hand(self):
        for sequence in [each for each in self.sequences if not each.finished][:1]:
            sequence.propose()
            self.check()
            sequence.accept()

    def change_drafters(self):
        budget = self.session.activity.budget_bytes
        self.session.set_draft(self.random.choice(self.drafts))
        self.session._engine.scheduler.budget_bytes = budget

    def act(self):
        common = [self.submit, self.read_a_job, self.chat, self.advance_sequences]
        rare = [self.cancel_a_job, self.leave_a_chat, self.take_a_round_by_hand, self.change_drafters]
        self.random.choice(3 * common + rare)()
        self.check()

    def finish(self):
        for job, prompt, settings in self.jobs:
            self.read(job)
            self.said.append((prompt, settings, job.result().tokens, job.result().finish_reason))
        for sequence in self.sequences:
            self.read(sequence.stream())
            tokens, reply = sequence.tokens, sequence.reply
            self.said.append((tokens[: -len(reply.tokens)], sequence.settings.to_dict(), reply.tokens, "length"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(1))
def test_any_crowd_stays_within_the_budget_and_each_reply_is_as_if_alone(tiny, either_backend, notices, kind, seed):
    folder = tiny(kind)
    with edgespec.load(folder, draft=["ngram", folder]) as session:
        squeeze(session, 1.3 * price(session, 512))
        crowd = Crowd(session, [["ngram", folder], ["ngram", tiny(kind, seed=1)]], f"{kind} {session.backend} {seed}")
        for _ in range(20):
            crowd.act()
        while not session.activity.paused:
            assert len(crowd.jobs) < 60, "nothing is preempted"
            crowd.submit()
            crowd.advance_sequences()
        crowd.finish()
    assert any("KV cache was dropped" in notice for notice in notices())
    assert len(crowd.said) > 10
    with edgespec.load(folder, draft="none", prefix_cache_bytes=0) as oracle:
        for prompt, settings, tokens, reason in crowd.said:
            whole = oracle.sequence(prompt, **settings).run().tokens
            assert tokens == (whole[: len(tokens)] if reason == "cancelled" else whole)
