"""Random users share one session under a small budget, and each gets the reply that it would get alone."""

import random
from itertools import islice, zip_longest

import pytest

import edgespec
from edgespec.models import memory
from tests.session.test_memory import LETTERS, bound_steps, price, squeeze
from tests.session.test_scheduler import KINDS


class Crowd:
    """Random users of one session. `said` gains each reply's prompt, settings, tokens, and whether it is whole."""

    def __init__(self, session, drafts, seed):
        self.session, self.drafts, self.random = session, drafts, random.Random(seed)
        self.jobs, self.chats, self.sequences, self.said = [], [], [], []
        bound_steps(session, 5000)

    def settings(self):
        drawn = {"seed": self.random.randrange(99), "draft_tokens": self.random.choice([None, 0, 3])}
        return LETTERS | drawn | {"max_tokens": self.random.randint(1, 14)}

    def text(self):
        return "shared " * self.random.choice([0, 10]) + self.random.choice("xyz") * self.random.choice([1, 50, 170])

    def check(self):
        assert self.session.memory_bytes <= memory.held_bytes() <= self.session.activity.budget_bytes

    def read(self, chunks, most=None):
        for _ in islice(chunks, most):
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
        self.note(chat, settings)

    def read_two_chats_in_turn(self):
        asked = [(self.session.chat(), self.settings()) for _ in "12"]
        self.read(zip_longest(*(chat.stream(self.text(), **settings) for chat, settings in asked)))
        for chat, settings in asked:
            self.note(chat, settings)

    def note(self, chat, settings):
        tokens, reply = chat._replier.sequence.state.tokens, chat.messages[-1]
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
        crowd.read_two_chats_in_turn()
        crowd.finish()
    assert any("KV cache was dropped" in notice for notice in notices())
    assert len(crowd.said) > 10
    with edgespec.load(folder, draft="none", prefix_cache_bytes=0) as oracle:
        for prompt, settings, tokens, reason in crowd.said:
            whole = oracle.sequence(prompt, **settings).run().tokens
            assert tokens == (whole[: len(tokens)] if reason == "cancelled" else whole)
