import random
import tracemalloc

import edgespec
from edgespec.drafters.ngram import NgramDrafter
from edgespec.drafters.protocol import Context
from edgespec.models.prompt import EmbeddingSpan, Prompt, TextSpan, shared_length
from tests.doubles import scripted


class Paper:
    def __init__(self, room):
        self.room, self.text, self.confidence = room, "", []

    def copy(self, tokens, confidence):
        self.text, self.confidence = bytes(tokens).decode(), confidence


def propose(state, text, room=6):
    paper = Paper(room)
    state.propose(Context(list(text.encode()), None, None), paper)
    return paper


def test_it_copies_what_followed_the_longest_match():
    assert propose(NgramDrafter().begin(), "red fox ran; old fox sat; red fox").text == " ran; "
    assert propose(NgramDrafter().begin(), "abc").text == ""


def test_a_copy_that_reaches_the_present_repeats():
    assert propose(NgramDrafter().begin(), "xabab").text == "ababab"


def test_a_longer_match_is_more_confident():
    short, long = (propose(NgramDrafter().begin(), text).confidence[0] for text in ("abcdefgh.h", "abcdefgh.abcdefgh"))
    assert short < 0.5 < long


def test_a_match_whose_places_disagree_is_less_confident():
    agreed, split = (propose(NgramDrafter().begin(), text).confidence[0] for text in ("ax.bax,cax;a", "ay.baz,cax;a"))
    assert split < agreed / 2


def test_a_keys_length_follows_what_was_accepted_for_it():
    state = NgramDrafter().begin()
    assert propose(state, "k123456 k").text == "123456"
    assert propose(state, "k123456 k12-+k").text == "12-"
    assert propose(state, "k123456 k12-+k12-*k").text == "12-*k1"


def test_rewinding_forgets_the_tokens_that_were_taken_back():
    state = NgramDrafter(shared_bytes=0).begin()
    propose(state, "a1 a2 a")
    state.rewind(3)
    assert propose(state, "a1 b2 a", room=1).text == "1"


def test_the_search_finds_the_places_that_a_plain_scan_does():
    choices = random.Random(0)
    for _ in range(300):
        text = "".join(choices.choices("ab" if choices.random() < 0.7 else "aaaaaaaab", k=choices.randint(1, 60)))
        places = [
            [end for end in range(size, len(text)) if text[end - size : end] == text[-size:]]
            for size in (16, 8, 4, 2, 1)
        ]
        latest = next(filter(None, places), [])[-6:]
        source = max(latest, key=lambda end: (shared_length(text[:end][::-1], text[::-1]), end), default=len(text))
        assert propose(NgramDrafter(0).begin(), text).text == (text[source:] * 6)[:6]


def test_a_round_reads_only_the_new_tokens():
    class Counting(list):
        read = 0

        def __getitem__(self, span):
            Counting.read += len(part := super().__getitem__(span))
            return part

    state, tokens = NgramDrafter().begin(), Counting(n % 100 for n in range(5000))
    state.propose(Context(tokens, None, None), Paper(4))
    tokens += [0, 1]
    state.propose(Context(tokens, None, None), Paper(4))
    assert Counting.read == 5002


def test_a_copy_stops_before_a_picture_and_two_pictures_never_match():
    def picture(digest):
        return EmbeddingSpan(tokens=tuple(b"###"), digest=digest, embed=None)

    def after(*spans):
        paper = Paper(6)
        prompt = Prompt(tuple(TextSpan(tuple(span)) if isinstance(span, bytes) else span for span in spans))
        NgramDrafter().begin().propose(Context(prompt.tokens, None, None, prompt), paper)
        return paper.text

    assert after(b"see: ", picture(1), b" see") == ": "
    assert after(b"see", picture(1), b" see") == ""
    assert after(picture(1), b"=cat, ", picture(2), b"=dog, ", picture(1), b"=").startswith("cat")


def reply(drafter, prompt, text, scope=""):
    """The draft that follows a reply that has come this far."""
    paper, ids = Paper(6), Prompt.of(prompt.encode())
    drafter.begin().propose(Context(list((prompt + text).encode()), None, None, ids, scope=scope), paper)
    return paper


def test_other_replies_give_their_commonest_continuation_and_other_prompts_give_none():
    drafter = NgramDrafter()
    for number, text in enumerate(["open(file)", "open(file)", "open(file)", "open(door)"]):
        reply(drafter, f"secret {number}", text)
    assert reply(drafter, "4", "open(").text == "file)"
    assert reply(drafter, "5", "secr").text == ""
    for number in range(6, 9):
        reply(drafter, str(number), "open(door)")
    assert reply(drafter, "9", "open(").text == "door)"


def test_a_scope_learns_nothing_from_the_replies_of_another():
    drafter = NgramDrafter()
    reply(drafter, "1", "pin 4711", scope="app")
    reply(drafter, "2", "pin 9032", scope="server")
    assert reply(drafter, "3", "pin ", scope="app").text == "4711"
    assert reply(drafter, "4", "pin ", scope="third").text == ""
    assert reply(drafter, "1", "pin ", scope="server").text == "9032"


def test_confidence_grows_with_the_count_and_falls_with_dissent():
    def after(*texts):
        drafter = NgramDrafter()
        for number, text in enumerate(texts):
            reply(drafter, chr(1 + number), text)
        return reply(drafter, "?", "abcd").confidence[0]

    assert after("abcdx", "abcdy") < after("abcdx") < after(*["abcdx"] * 3) < after(*["abcdx"] * 40) < 1


def test_the_counts_stay_under_their_cap_and_keep_the_latest():
    drafter = NgramDrafter(20_000)
    tracemalloc.start()
    for number in range(100):
        reply(drafter, str(number), " ".join(str(number * 7919 + step) for step in range(10)))
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 50_000
    reply(drafter, "last", "the latest")
    assert reply(drafter, "next", "the la").text.startswith("test")


def test_a_session_drafts_from_its_earlier_replies_even_for_a_repeated_prompt(tiny):
    session, script = scripted(tiny())
    session.set_draft("ngram")
    script.tokens, script.start = list(b"abcdefghijklmnopqrstuvwxyz"), 1
    replies = [next(session.generate([prompt], raw=True, draft_tokens=8)) for prompt in "1123"]
    assert {each.text for each in replies} == {"abcdefghijklmnopqrstuvwxyz"}
    assert [each.stats.accepted > 18 for each in replies] == [False, True, True, True]


def test_a_chat_regenerates_from_its_earlier_reply_and_a_chat_of_another_scope_does_not(tiny):
    session = edgespec.load(tiny(), draft="ngram")
    settings = {"min_tokens": 40, "max_tokens": 40, "draft_tokens": 8, "temperature": 5.0, "seed": 1}
    chat, other = session.chat(**settings), session.chat(**settings)
    other.scope = "other"
    replies = [chat.send("Hi"), list(chat.regenerate())[-1].reply, other.send("Hi")]
    assert replies[0].tokens == replies[1].tokens == replies[2].tokens
    assert [each.stats.accepted > 25 for each in replies] == [False, True, False]


def test_a_session_drafts_a_request_from_the_replies_of_its_own_scope_alone(tiny):
    session, script = scripted(tiny())
    session.set_draft("ngram")
    script.tokens, script.start = list(b"abcdefghijklmnopqrstuvwxyz"), 1
    scopes = {"1": "", "2": "clients", "3": "clients", "4": ""}
    replies = [session.submit(prompt, raw=True, scope=own, draft_tokens=8).result() for prompt, own in scopes.items()]
    assert [each.stats.accepted > 18 for each in replies] == [False, False, True, True]
