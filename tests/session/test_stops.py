"""Text, tokens, counts and caches all end at the same token, wherever it falls in an accepted block."""

import random
from threading import Event

import pytest

from edgespec.session.output.text import Stops
from tests.doubles import Knowing, scripted
from tests.tiny import END

PROMPT = list(b"say:")


@pytest.fixture
def saying(tiny, either_backend):
    session, script = scripted(tiny("lfm2"))

    def start(said, **settings):
        script.start, script.tokens = len(PROMPT), list(said.encode()) if isinstance(said, str) else said
        session.set_draft(Knowing(PROMPT + script.tokens))
        return session.sequence(PROMPT, **{"draft_tokens": 4} | settings)

    return start


def cached_on_going_on(sequence):
    sequence.restart([*sequence.tokens, 1], max_tokens=1)
    return sequence.run().stats.cached_tokens


def test_nothing_gets_out_after_an_end_token(saying):
    for slot in range(7):
        sequence = saying([*b"abcdef"[:slot], END, *b"leak"])
        reply = sequence.run()
        assert (reply.text, reply.finish_reason) == ("abcdef"[:slot], "eos")
        assert reply.tokens == [*b"abcdef"[:slot], END]
        assert cached_on_going_on(sequence) == len(PROMPT) + slot


def test_exactly_the_limit_is_delivered(saying):
    for limit in range(1, 12):
        chunks = list(saying("abcdefghijklmnop", max_tokens=limit).stream())
        assert "".join(chunk.text for chunk in chunks) == chunks[-1].reply.text == "abcdefghijklmnop"[:limit]
        assert (chunks[-1].reply.finish_reason, chunks[-1].reply.stats.generated_tokens) == ("length", limit)


def test_a_stop_string_is_never_shown_even_across_rounds(saying):
    for lead in range(7):
        sequence = saying("x" * lead + "STOP and more", stop="STOP")
        chunks = list(sequence.stream())
        reply = chunks[-1].reply
        assert "".join(chunk.text for chunk in chunks) == reply.text == "x" * lead
        assert (reply.finish_reason, reply.tokens) == ("stop", list(b"x" * lead + b"STOP"))
        assert reply.stats.accepted <= reply.stats.generated_tokens == lead + 4
        assert cached_on_going_on(sequence) == len(PROMPT) + lead + 3


def test_a_false_start_of_a_stop_string_is_held_and_then_released(saying):
    texts = [chunk.text for chunk in saying("aSTx.ST", stop=["STOP", "zzz"]).stream() if chunk.token is not None]
    assert texts == ["a", "", "", "STx", ".", "", "", "ST"]


def test_stop_tokens_may_span_rounds(saying):
    reply = saying("abcdefgh", stop_tokens=[list(b"ef")]).run()
    assert (reply.tokens, reply.finish_reason) == (list(b"abcdef"), "stop")


def test_the_last_of_the_most_stops_allowed_ends_the_reply(saying):
    strings, runs = [f"a{number}!" for number in range(1024)], [[97, 300, number] for number in range(1023)]
    assert saying("xa10a1023!y", stop=strings).run().text == "xa10"
    assert saying("abcd", stop_tokens=[*runs, list(b"bc")]).run().text == "abc"


def test_text_is_shown_up_to_the_first_stop_or_to_what_may_begin_one():
    choices = random.Random(0)

    def word(longest):
        return "".join(choices.choices("abc", k=choices.randint(1, longest)))

    for _ in range(500):
        strings = [word(6) + word(2) for _ in range(choices.randint(1, 5))]
        stops, text, shown = Stops(strings), "", ""
        while not stops.found and len(text) < 30:
            text += (piece := word(4))
            shown += stops.add(piece)
            found = [text.find(stop) for stop in strings if stop in text]
            begun = [at for at in range(len(text) + 1) if any(stop.startswith(text[at:]) for stop in strings)]
            assert (shown, bool(stops.found)) == (text[: min(found or begun)], bool(found))


def test_at_one_token_an_end_beats_a_stop_and_a_stop_beats_the_limit(saying):
    assert saying([*b"ab", END], max_tokens=3, stop_tokens=[[END]]).run().finish_reason == "eos"
    assert saying("abc", max_tokens=3, stop="c").run().finish_reason == "stop"


def test_characters_split_across_tokens_arrive_whole(saying):
    texts = [chunk.text for chunk in saying("naïve 日本語 🦉").stream()]
    assert [text for text in texts if text] == list("naïve 日本語 🦉")
    assert saying("a🦉", max_tokens=3).run().text == "a"
    assert saying([*b"a", 0xFF, *b"b"]).run().text == "a\ufffdb"


@pytest.mark.parametrize("draft_tokens", [0, 4])
@pytest.mark.parametrize("how", ["cancel", "abandon"])
def test_a_stream_ends_at_the_last_token_that_it_delivered(saying, how, draft_tokens):
    for count in range(1, 8):
        sequence, cancel = saying("abcdefghijkl", draft_tokens=draft_tokens), Event()
        for chunk in sequence.stream(cancel=cancel):
            if chunk.token == b"abcdefghijkl"[count - 1]:
                if how == "abandon":
                    break
                cancel.set()
        reply = sequence.reply
        assert (reply.text, reply.finish_reason, reply.stats.generated_tokens) == (
            "abcdefghijkl"[:count],
            "cancelled",
            count,
        )
        assert sequence.finished
        assert cached_on_going_on(sequence) == len(PROMPT) + count - 1


def test_a_cancel_while_the_prompt_is_read_keeps_the_part_that_was_read(tiny):
    session, _ = scripted(tiny())
    step, cancel = session._model.prompt_step, Event()
    sequence = session.sequence([7] * (step + 50))
    chunks = [(chunk, cancel.set())[0] for chunk in sequence.stream(cancel=cancel)]
    assert [chunk.prompt_read for chunk in chunks] == [step + 1, step + 1]
    assert (chunks[-1].reply.finish_reason, chunks[-1].reply.tokens) == ("cancelled", [])
    assert cached_on_going_on(sequence) == step
