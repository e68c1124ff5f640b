"""Chats whose replies share rounds."""

import signal
from itertools import islice

import pytest

import edgespec
from edgespec.session.engine import Engine
from edgespec.session.state import SequenceState
from tests.tiny import END

SETTINGS = {"max_tokens": 30, "temperature": 1.0, "seed": 1, "logit_bias": {END: -99.0}}


@pytest.fixture
def session(tiny):
    with edgespec.load(tiny(), draft="ngram") as session:
        yield session


def begun(session, text, **settings):
    chat = session.chat(**SETTINGS | settings)
    chat.batched = True
    return chat, chat.stream(text)


def alone(session, text):
    return tuple(session.chat(**SETTINGS).send(text).tokens)


def test_reading_one_reply_advances_the_others_and_changes_no_token(session):
    (one, first), (two, second), (three, third) = (begun(session, text) for text in ("a", "bb", "ccc"))
    before = two.context_tokens
    list(first)
    assert two.context_tokens > before + 10 and not two.messages[-1].tokens
    list(second)
    shown = [chunk.token for chunk in islice(third, 5) if chunk.token is not None]
    third.close()
    assert list(three.messages[-1].tokens) == shown
    list(three.continue_reply(max_tokens=30 - len(shown)))
    assert [chat.messages[-1].tokens for chat in (one, two, three)] == [alone(session, t) for t in ("a", "bb", "ccc")]


def test_an_error_ends_only_its_own_reply(session, monkeypatch):
    (one, first), (_, second) = begun(session, "a"), begun(session, "bb", seed=2)
    needed = SequenceState.bytes_needed.fget
    huge = property(lambda state: 2**50 if state.request.settings.seed == 2 else needed(state))
    monkeypatch.setattr(SequenceState, "bytes_needed", huge)
    list(first)
    with pytest.raises(edgespec.EdgespecError, match="needs"):
        list(second)
    assert one.messages[-1].tokens == alone(session, "a")


def test_ctrl_c_in_one_reply_takes_no_token_from_another(session, monkeypatch):
    (_, first), (_, second) = begun(session, "a"), begun(session, "bb")
    list(islice(first, 5))
    step = Engine.step

    def interrupted(*given, **options):
        signal.raise_signal(signal.SIGINT)
        return step(*given, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "step", interrupted)
        list(first)
    assert tuple(chunk.token for chunk in second if chunk.token is not None) == alone(session, "bb")
