"""Schemas, regular expressions and the think budget hold, and a draft changes no token under them."""

import json
import re

import pytest

import edgespec
from edgespec import InputError
from tests.doubles import Knowing
from tests.tiny import END, SMOL, SPECIAL, TEMPLATE, make_model, write_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["bug", "billing"]},
        "urgent": {"type": "boolean"},
        "note": {"maxLength": 4, "type": "string"},
    },
    "required": ["kind", "urgent", "note"],
    "additionalProperties": False,
}
REGEX = r"(yes|no), [0-9]{3}/é"
SAMPLED = {"temperature": 1.2, "top_k": 20, "top_p": 0.9, "seed": 3}
THINK, UNTHINK = 258, 259


def assert_valid(text):
    ticket = json.loads(text)
    assert list(ticket) == SCHEMA["required"]
    assert ticket["kind"] in ("bug", "billing") and isinstance(ticket["urgent"], bool) and len(ticket["note"]) <= 4


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
@pytest.mark.parametrize("sampling", [{}, SAMPLED | {"repetition_penalty": 1.2}], ids=["greedy", "sampled"])
def test_an_answer_matches_its_schema_with_the_same_tokens_under_any_drafter(tiny, either_backend, kind, sampling):
    session = edgespec.load(tiny(kind), draft="none")
    plain = session.sequence("ticket:", schema=SCHEMA, **sampling).run()
    assert_valid(plain.text)
    assert plain.finish_reason == "eos"
    for draft in ("ngram", tiny(kind, seed=1), Knowing([*b"ticket:", *plain.tokens], "sometimes")):
        session.set_draft(draft)
        reply = session.sequence("ticket:", schema=SCHEMA, draft_tokens=4, **sampling).run()
        assert reply.tokens == plain.tokens
        assert reply.stats.drafters["forced"].accepted == reply.stats.drafters["forced"].drafted > 10


def test_a_drafter_draws_under_the_same_masks(tiny, either_backend):
    session = edgespec.load(tiny(), draft=tiny())
    stats = session.sequence("x", regex="[a-c]+", min_tokens=20, max_tokens=20, draft_tokens=3, **SAMPLED).run().stats
    assert stats.drafters["model"].accepted == stats.drafters["model"].drafted >= 15


def test_a_draft_is_cut_at_its_first_illegal_token(tiny):
    assert edgespec.load(tiny()).sequence("x", regex="ab+c").propose(b"abbxc") == list(b"abb")


def test_each_request_of_a_batch_has_its_own_grammar_or_none(tiny, either_backend):
    session = edgespec.load(tiny(), draft=["ngram", tiny()])
    requests = [{"schema": SCHEMA}, {"regex": REGEX}, {"max_tokens": 9}, {"schema": '{"type": "boolean"}'}]
    requests = [{"prompt": "go", "draft_tokens": 2, **request} for request in requests]
    ticket, pattern, _, boolean = together = list(session.generate(requests, **SAMPLED))
    assert_valid(ticket.text)
    assert re.fullmatch(REGEX, pattern.text) and boolean.text in ("true", "false")
    assert [each.tokens for each in together] == [next(session.generate([each], **SAMPLED)).tokens for each in requests]


def test_a_grammar_follows_a_fork_a_checkpoint_and_a_resume(tiny, tmp_path):
    session = edgespec.load(tiny("qwen3_5"), draft="ngram")
    sequence = session.sequence("x", schema=SCHEMA, draft_tokens=2, **SAMPLED)
    for _ in range(6):
        session.advance([sequence])
    checkpoint, fork, other = sequence.checkpoint(), sequence.fork(), sequence.fork(seed=4)
    sequence.save(tmp_path / "half.edgespec")
    whole = sequence.run().tokens
    sequence.restore(checkpoint)
    for each in (sequence, fork, session.resume_sequence(tmp_path / "half.edgespec")):
        assert each.run().tokens == whole
    assert_valid(other.run().text)


def test_a_reply_that_is_cut_short_says_so_and_can_be_continued(tiny, tmp_path):
    session = edgespec.load(tiny())
    chat = session.chat(schema=SCHEMA, **SAMPLED)
    assert chat.send("go", max_tokens=12).finish_reason == "length"
    chat.save(tmp_path / "chat.edgespec")
    resumed = session.resume(tmp_path / "chat.edgespec")
    list(resumed.continue_reply())
    assert resumed.messages[1].content == session.chat(schema=SCHEMA, **SAMPLED).send("go").text


def test_whitespace_cannot_go_on_for_ever(tiny):
    blanks = dict.fromkeys(b" \n\t\r", 50)
    schema = SCHEMA | {"x-guidance": {"whitespace_pattern": r"\s*"}}
    reply = edgespec.load(tiny()).sequence("x", schema=schema, logit_bias=blanks, max_tokens=400).run()
    assert_valid(reply.text)


def test_every_beam_matches(tiny):
    beams = edgespec.load(tiny()).beam_search("go", beams=3, regex="[ab]{2}c?")
    assert len(beams) == 3 and all(re.fullmatch("[ab]{2}c?", beam.text) for beam in beams)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"schema": {"type": "text"}}, r"not valid at \$.type"),
        ({"schema": {"type": "string", "minLength": 3, "maxLength": 2}}, "minLength"),
        ({"schema": {"pattern": "(?=a"}}, "pattern .* is not valid"),
        ({"schema": {"pattern": "(?=b)((a{999}){999}){999}"}}, "repeat too often"),
        ({"schema": {"$ref": "https://example.invalid/a.json"}}, "nothing is fetched"),
        ({"schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"schema": "{"}, "schema must be a JSON object"),
        ({"schema": {"title": "x" * 2**20}}, "limit of 1 MiB"),
        ({"regex": "(?<=a)b"}, "look-around"),
        ({"regex": "a", "schema": {}}, "not both"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(tiny, settings, cause):
    chat = edgespec.load(tiny()).chat()
    with pytest.raises(InputError, match=cause):
        chat.send("go", **settings)
    assert not chat.messages


def test_a_reply_that_does_not_match_cannot_be_continued_under_a_grammar(tiny):
    messages = [{"role": "user", "content": "go"}, {"role": "assistant", "content": "abc"}]
    session = edgespec.load(tiny())
    assert next(session.generate([{"messages": messages}], regex="abcd")).text == "d"
    with pytest.raises(InputError, match="does not match"):
        next(session.generate([{"messages": messages}], regex="x+"))


def thinker(folder, *, opens, one_token):
    opening = "assistant\n<think>\n{% endif" if opens else "assistant\n{% endif"
    template = "{# <think> </think> #}" + TEMPLATE.replace("assistant\n{% endif", opening)
    write_tokenizer(make_model(folder), template, [*SPECIAL, *(["<think>", "</think>"] if one_token else [])])
    return folder


@pytest.mark.parametrize("one_token", [True, False])
@pytest.mark.parametrize("opens", [True, False])
def test_thinking_is_free_until_its_budget_and_the_answer_matches(tmp_path, either_backend, opens, one_token):
    session = edgespec.load(thinker(tmp_path, opens=opens, one_token=one_token), draft="none")
    wish = {THINK if one_token else ord("<"): 25, **dict.fromkeys(range(97, 123), 20)}
    settings = {"regex": "[0-9]{3}", "think_budget": 9, "logit_bias": wish, "presence_penalty": 9, **SAMPLED}
    plain = session.chat().send("go", **settings)
    assert re.fullmatch("[0-9]{3}", plain.text)
    assert re.fullmatch("[a-z]{8,9}", re.sub("<think>|<", "", plain.thinking))
    for draft in ("ngram", tmp_path):
        session.set_draft(draft)
        assert session.chat().send("go", draft_tokens=4, **settings).tokens == plain.tokens


def test_a_chat_that_thought_under_a_schema_resumes_with_its_cache(tmp_path, notices):
    session = edgespec.load(thinker(tmp_path, opens=True, one_token=True), prefix_cache_bytes=0)
    chat = session.chat(schema=SCHEMA, think_budget=4, **SAMPLED)
    first = chat.send("go")
    chat.save(tmp_path / "chat.edgespec")
    second = session.resume(tmp_path / "chat.edgespec").send("again")
    assert second.tokens == chat.send("again").tokens
    assert second.stats.cached_tokens > first.stats.prompt_tokens // 2 and not notices()


@pytest.mark.parametrize("budget", [0, 5])
def test_a_budget_closes_thinking_past_a_ban_but_not_inside_a_character(tmp_path, budget):
    session = edgespec.load(thinker(tmp_path, opens=True, one_token=True))
    bias = {0xC3: 50, 0xA9: 40, UNTHINK: -float("inf"), END: -100}  # so that the two bytes of é take turns
    settings = {"logit_bias": bias, "presence_penalty": 30, "penalty_window": 1, "max_tokens": 9}
    reply = session.chat().send("go", think_budget=budget, **settings)
    assert (reply.thinking, reply.tokens.index(UNTHINK)) == (("ééé", 7) if budget else ("", 1))  # after a line end


@pytest.mark.real
def test_a_real_model_sorts_tickets_into_valid_json_with_or_without_a_drafter():
    tickets = [f"Sort this ticket as JSON: {text}" for text in ("I was charged twice.", "The app crashes at start!")]
    with edgespec.load(SMOL, bits=8, draft="ngram") as session:
        drafted, plain = (list(session.generate(tickets, schema=SCHEMA, draft_tokens=n)) for n in (4, 0))
    for reply, same in zip(drafted, plain, strict=True):
        assert_valid(reply.text)
        assert reply.stats.accepted
        assert reply.tokens == same.tokens or not reply.stats.exact
