"""llguidance's limits end no reply that can go on, and where they do end one, the error is theirs."""

import json

import pytest

import edgespec
from edgespec import InputError
from edgespec.session import matching
from tests.doubles import Knowing, scripted
from tests.tiny import END

HARD = r"(\w{1,20}\s?){1,20}"
TRAP = f"abc(x{HARD}|y[a-z]{{9}})"  # the fuel of `little_fuel` is enough for all but HARD


@pytest.fixture
def little_fuel(monkeypatch):
    monkeypatch.setattr(matching, "_FUEL_PER_MASK", 3000)


def test_at_most_twenty_words_can_be_enforced(tiny):
    assert edgespec.load(tiny()).submit("x", raw=True, regex=HARD, min_tokens=20, max_tokens=20).result().text


@pytest.mark.parametrize("drafted", [False, True])
def test_a_reply_that_llguidance_gives_up_on_says_so_and_fails_alone(tiny, little_fuel, drafted):
    session, script = scripted(tiny())
    script.tokens, script.start = list(b"abcx" + b"word" * 9), 1
    session.set_draft(Knowing([0, *script.tokens]) if drafted else "none")
    doomed = session.submit("x", raw=True, regex=TRAP, draft_tokens=8)
    beside = session.submit("x", raw=True, regex=TRAP, logit_bias={ord("y"): 99})
    texts = []
    with pytest.raises(InputError, match=r"too complex to enforce \(llguidance: lexer error: too many exp[a-z ]+\)"):
        for chunk in doomed:
            texts.append(chunk.text)
    assert "".join(texts).startswith("abcx")
    assert beside.result().text == "abc" + "y" * 10
    assert session.submit("x", raw=True, regex=TRAP, logit_bias={ord("y"): 99}).result().text == "abc" + "y" * 10


def test_a_draft_that_llguidance_gives_up_on_does_no_harm(tiny, little_fuel):
    session, script = scripted(tiny())
    script.tokens, script.start = list(b"abcywordsword"), 1
    sequence = session.sequence("x", regex=TRAP)
    assert len(sequence.propose(b"abcx" + b"word" * 9)) < 40  # cut where llguidance gave up
    sequence.accept()
    assert sequence.run().text == "abcywordsword"


@pytest.mark.parametrize("bounds", [{"maxLength": 200_000}, {"minLength": 590}, {"pattern": "^.{1,9999}$"}])
def test_a_long_string_goes_on_when_the_lexer_is_full(tiny, monkeypatch, bounds):
    monkeypatch.setattr(matching, "_LEXER_STATES", 1500)
    session, script = scripted(tiny(max_position_embeddings=1024))
    text = json.dumps("word " * 120)
    script.tokens, script.start = [*text.encode(), END], 1
    session.set_draft(Knowing([0, *script.tokens], "sometimes"))
    assert session.submit("x", raw=True, schema={"type": "string", **bounds}, draft_tokens=6).result().text == text
