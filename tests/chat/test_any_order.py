"""Whatever is done to a chat or a sequence, in whatever order, it answers as a fresh sequence fed the same ids."""

from itertools import islice

import numpy as np
import pytest
from hypothesis import seed, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import edgespec

TEXTS = st.text("abc é", min_size=1, max_size=12).filter(str.strip)
REPLY = {"max_tokens": 10, "temperature": 1, "logprobs": 1}


class Machine(RuleBasedStateMachine):
    def __init__(self, session, oracle, file):
        super().__init__()
        self.session, self.oracle, self.file, self.seed = session, oracle, file, 0
        self.chat = session.chat(**REPLY)
        self.sequence = session.sequence("abc", **REPLY | {"max_tokens": 60, "seed": 0, "draft_tokens": 2})
        self.checkpoints = []

    def teardown(self):
        self.check(self.sequence)
        self.sequence.close()
        self.chat.close()

    def check(self, sequence):
        reply = sequence.reply
        if reply.tokens:
            asked = sequence.settings.to_dict() | {"draft_tokens": 0, "max_tokens": len(reply.tokens)}
            with self.oracle.sequence(sequence.tokens[: -len(reply.tokens)], **asked) as fresh:
                expected = fresh.run()
            assert reply.tokens == expected.tokens
            ours, theirs = ([row.logprob for row in each.logprobs] for each in (reply, expected))
            np.testing.assert_allclose(ours, theirs, atol=2e-3)

    def follow(self, start, drafts, chunks=None):
        self.seed += 1
        stream = start(seed=self.seed, draft_tokens=drafts)
        shown = "".join(chunk.text for chunk in islice(stream, chunks))
        stream.close()
        assert shown in self.chat.messages[-1].content
        self.check(edgespec.Sequence(self.chat._replier.sequence))

    @rule(text=TEXTS, drafts=st.sampled_from([0, 3]), chunks=st.none() | st.integers(0, 9))
    def send_and_perhaps_cancel(self, text, drafts, chunks):
        self.follow(lambda **asked: self.chat.stream(text, **asked), drafts, chunks)

    @precondition(lambda self: self.chat.messages)
    @rule(text=TEXTS, turn=st.integers(0, 9))
    def edit(self, text, turn):
        self.follow(lambda **asked: self.chat.edit(2 * turn % len(self.chat.messages), text, **asked), 3)

    @precondition(lambda self: self.chat.messages)
    @rule(action=st.sampled_from(["regenerate", "continue_reply"]))
    def answer_again(self, action):
        self.follow(getattr(self.chat, action), 3)

    @rule(caches=st.booleans())
    def save_and_resume(self, caches):
        before = self.chat.messages
        with self.chat as chat, self.sequence as sequence:
            chat.save(self.file, caches=caches)
            self.chat = self.session.resume(self.file)
            sequence.save(self.file, caches=caches)
            self.sequence, self.checkpoints = self.session.resume_sequence(self.file), []
        assert self.chat.messages == before

    @rule()
    def fork(self):
        with self.chat as chat, self.sequence as sequence:
            self.chat, self.sequence, self.checkpoints = chat.branch(), sequence.fork(), []

    @rule(rounds=st.integers(1, 5))
    def checkpoint_and_advance(self, rounds):
        self.checkpoints.append((self.sequence.checkpoint(), self.sequence.tokens))
        for _ in range(rounds):
            self.session.advance([self.sequence])

    @precondition(lambda self: self.checkpoints)
    @rule(which=st.integers(0, 9))
    def restore(self, which):
        del self.checkpoints[which % len(self.checkpoints) + 1 :]
        checkpoint, tokens = self.checkpoints[-1]
        self.sequence.restore(checkpoint)
        assert self.sequence.tokens == tokens
        self.session.advance([self.sequence])


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen3_5", "mamba2"])
def test_any_order_of_steps_agrees_with_a_fresh_sequence(tiny, either_backend, tmp_path, kind, request):
    oracle = edgespec.load(tiny(kind), draft="none", prefix_cache_bytes=0)
    with edgespec.load(tiny(kind), draft=["ngram", tiny(kind)], draft_bits=4) as session:
        machine = seed(request.node.name)(lambda: Machine(session, oracle, tmp_path / "state.edgespec"))
        quick = settings(max_examples=4, stateful_step_count=14)  # other orders for each case
        run_state_machine_as_test(machine, settings=quick)
