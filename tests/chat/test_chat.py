"""A chat reads again only what changed, on every kind of cache."""

import gc
import json
import subprocess
import sys
import weakref
from dataclasses import replace

import pytest

import edgespec
from edgespec import Conversation, InputError, Message, UsageError
from tests.doubles import scripted
from tests.tiny import END, SPECIAL, START, TEMPLATE, make_model, write_tokenizer

KINDS = ["llama", "gemma3", "qwen3_5", "mamba2"]
# Only printable bytes, so that a reply's text and its tokens stand for each other.
SETTINGS = {"max_tokens": 12, "temperature": 1, "seed": 1, "logit_bias": dict.fromkeys(range(97, 123), 30)}
OPENING = len("_assistant\n")  # tokens
THINK, UNTHINK = 258, 259
SECRET = "The key to the shed is under the third flowerpot. " * 3


def last(chunks):
    return list(chunks)[-1].reply


def computed(reply):
    return reply.stats.prompt_tokens - reply.stats.cached_tokens


def turn(text):
    """The tokens of a new user message and the opening of its reply, with the last reply's last token and its end."""
    return 3 + len(f"_user\n{text}_\n") + OPENING


def fresh(session, chat):
    """The last reply as a chat with no cache gives it."""
    with edgespec.load(session.model) as other:
        return last(other.chat(chat.conversation).regenerate()).tokens


@pytest.fixture(params=KINDS)
def session(request, tiny):
    with edgespec.load(tiny(request.param)) as session:
        yield session


@pytest.fixture
def chat(session):
    chat = session.chat(system="Be brief.", **SETTINGS)
    for text in ("first question", "second question"):
        chat.send(text)
    return chat


def test_a_new_turn_reads_only_the_new_message(session, chat):
    reply = chat.send("third")
    assert computed(reply) == turn("third")
    assert reply.tokens == fresh(session, chat)
    assert [message.role for message in chat.messages] == ["user", "assistant"] * 3
    assert sum(count for _, count in chat.messages[-1].sources) == len(reply.text) == 12


def test_regenerating_reads_nothing_again(session, chat):
    before = chat.messages[-1]
    assert (computed(last(chat.regenerate(seed=2))), len(chat.messages)) == (1, 4)
    assert chat.messages[-1].content != before.content
    assert last(chat.regenerate()).text == before.content


def test_an_edit_reads_from_that_message_on(session, chat):
    chat.send("third")
    reply = last(chat.edit(2, "other"))
    assert [message.content for message in chat.messages[::2]] == ["first question", "other"]
    assert computed(reply) <= len("\nother_\n") + OPENING
    assert reply.tokens == fresh(session, chat)


def test_a_branch_has_the_cache_and_leaves_its_parent_alone(session, chat):
    branch = chat.branch(2)
    reply = branch.send("aside")
    assert computed(reply) <= len("\naside_\n") + OPENING
    assert reply.tokens == fresh(session, branch)
    assert (len(chat.messages), computed(chat.send("third"))) == (4, turn("third"))


def test_a_stopped_reply_continues_as_if_never_stopped(session):
    settings = SETTINGS | {"seed": None, "frequency_penalty": 0.5}
    chat = session.chat(**settings)
    for chunk in chat.stream("go"):
        if chunk.stats.generated_tokens >= 4:
            break
    stopped = chat.messages[-1]
    assert (stopped.finish_reason, stopped.stats.generated_tokens) == ("cancelled", len(stopped.content))
    rest = last(chat.continue_reply(max_tokens=12 - len(stopped.tokens)))
    assert computed(rest) == 1
    whole = session.chat(**settings).send("go", seed=stopped.settings.seed)
    assert chat.messages[-1].content == stopped.content + rest.text == whole.text


def test_a_comparison_replays_without_drafting_and_changes_nothing(session, chat):
    before = chat.conversation
    comparison = chat.compare(1)
    assert comparison.identical
    assert (comparison.plain.text, comparison.plain.stats.drafted) == (before.messages[1].content, 0)
    assert (chat.conversation, computed(chat.send("third"))) == (before, turn("third"))


def test_a_comparison_replays_a_continued_reply_whole_or_says_why_it_cannot(tiny):
    chat = edgespec.load(tiny()).chat(**SETTINGS)
    chat.send("go", seed=None)
    list(chat.continue_reply(max_tokens=3, draft_tokens=2))
    assert chat.compare().plain.text == chat.messages[1].content
    for change in (lambda: list(chat.continue_reply(seed=2)), lambda: setattr(chat, "system", "Other.")):
        list(chat.regenerate())
        change()
        with pytest.raises(UsageError, match="cannot be replayed"):
            chat.compare()
    list(chat.regenerate())
    with pytest.raises(UsageError, match="cannot be replayed"):
        edgespec.load(tiny(seed=1)).chat(chat.conversation).compare()


def test_a_reply_that_reaches_the_end_of_the_context_goes_on_without_the_oldest_turns(tiny, notices):
    chat = edgespec.load(tiny(max_position_embeddings=200)).chat(**SETTINGS | {"max_tokens": None})
    chat.send("a" * 40, max_tokens=12)
    whole = chat.branch().send("b").text
    chat.send("b", max_tokens=80)
    list(chat.continue_reply())
    assert (chat.messages[3].content, chat.compare().identical, notices()) == (whole, True, [])
    assert last(chat.continue_reply()).text
    assert (chat.context_tokens, chat.conversation.first_in_view, len(notices())) == (200, 2, 1)
    with pytest.raises(InputError, match="fills the model's context of 200 tokens"):
        chat.continue_reply()
    assert chat.send("c").text


@pytest.mark.parametrize("stop", [{"stop": "cde"}, {"stop_tokens": [list(b"cde")]}])
def test_a_stop_holds_across_the_place_where_a_reply_was_continued(tiny, stop):
    session, script = scripted(tiny())
    chat = session.chat(**stop)
    stream = chat.stream("go", max_tokens=4)
    script.start, script.tokens = chat.context_tokens, list(b"abcdefg")
    assert last(stream).text == "abcd"
    rest = last(chat.continue_reply())
    assert (rest.tokens, rest.finish_reason) == (list(b"e"), "stop")


@pytest.mark.parametrize(("content", "written"), [("", "<think>\nhmm"), ("Yes", "<think>\nhmm\n</think>\n\nYes")])
def test_a_reply_without_ids_continues_from_its_thinking_and_its_text(tmp_path, content, written):
    write_tokenizer(make_model(tmp_path), TEMPLATE, [*SPECIAL, "<think>", "</think>"])
    session = edgespec.load(tmp_path)
    messages = Message("user", "cut \ud83e"), Message("assistant", content, thinking="hmm")
    chat = session.chat(Conversation(messages=messages), **SETTINGS)
    rest = last(chat.continue_reply())
    assert session.decode(chat._replier.sequence.state.tokens[:-12]).endswith(
        f"cut \ufffd<|im_end|>\n<|im_start|>assistant\n{written}"
    )
    assert (chat.messages[1].thinking, chat.messages[1].content) == (f"hmm{rest.thinking}", content + rest.text)
    assert bool(rest.text) == bool(content)


@pytest.mark.parametrize("closed", [False, True])
def test_a_closed_or_dropped_session_lets_go_of_its_model_at_once(tiny, either_backend, monkeypatch, closed):
    session = edgespec.load(tiny(), draft=tiny(seed=1))
    chat, model = session.chat(**SETTINGS), weakref.ref(session._model)
    stream = chat.stream("go", draft_tokens=0)
    shown = "".join(next(stream).text for _ in range(3))
    monkeypatch.setattr(gc, "collect", lambda: 0)
    if closed:
        session.close()
        assert (chat.messages[1].content, chat.messages[1].stats.generated_tokens) == (shown, 2)
    else:
        del session, chat, stream
    assert model() is None


def test_a_comparison_shows_where_and_by_how_much_two_replies_part(tiny):
    session = edgespec.load(tiny())
    chat = session.chat()
    reply = chat.send("go", max_tokens=5, logprobs=2)
    (_, best), (second, runner_up) = reply.logprobs[3].top
    changed = replace(chat.messages[1], tokens=(*reply.tokens[:3], second))
    comparison = session.chat(Conversation(messages=(chat.messages[0], changed))).compare()
    assert (comparison.first_difference, comparison.logit_gap) == (3, pytest.approx(best - runner_up, abs=1e-3))


def test_the_gap_of_a_token_that_a_filter_dropped_is_its_distance_from_the_filters_edge(tiny):
    """At so high a temperature the noise alone decides among the candidates, and it favours the third-best token."""
    session = edgespec.load(tiny())
    (_, _), (_, second), (token, third) = session.chat().send("go", max_tokens=1, logprobs=3).logprobs[0].top

    def first_token(chat, top_k):
        return chat.send("go", max_tokens=1, temperature=1000, top_k=top_k).tokens[0]

    seed = next(seed for seed in range(99) if first_token(session.chat(seed=seed), 3) == token)
    first_token(chat := session.chat(seed=seed), 2)
    changed = replace(chat.messages[1], tokens=(token,))
    comparison = session.chat(Conversation(messages=(chat.messages[0], changed))).compare()
    assert 0.99 * (second - third) <= comparison.logit_gap <= 2.01 * (second - third)


@pytest.mark.parametrize("session", ["gemma3", "qwen3_5"], indirect=True)  # full, windowed and recurrent caches
def test_a_new_process_resumes_with_only_the_new_message_computed(session, chat, tmp_path):
    chat.save(tmp_path / "chat.edgespec")
    program = (
        "import edgespec, json, sys; chat = edgespec.load(sys.argv[1]).resume(sys.argv[2]);"
        "print(json.dumps(chat.send('third').to_dict()))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, session.model, tmp_path / "chat.edgespec"])
    resumed = json.loads(output)
    assert resumed["tokens"] == chat.send("third").tokens
    assert resumed["stats"]["prompt_tokens"] - resumed["stats"]["cached_tokens"] == turn("third")


def test_the_cache_survives_a_change_of_drafter_but_not_of_weights(tiny, tmp_path, notices):
    session = edgespec.load(tiny(), draft=tiny(hidden_size=32), prefix_cache_bytes=0)
    chat = session.chat(**SETTINGS, draft_tokens=2)
    chat.send("first")
    chat.save(tmp_path / "chat.edgespec")
    session.set_draft("ngram")
    for each in (chat, session.resume(tmp_path / "chat.edgespec")):
        assert computed(each.send("second")) == turn("second")
    assert notices() == []
    for other in (edgespec.load(tiny(seed=1)), edgespec.load(tiny(), bits=8), edgespec.load(tiny(), kv_bits=8)):
        resumed = other.resume(tmp_path / "chat.edgespec")
        assert resumed.messages == chat.messages[:2]
        assert resumed.send("second").stats.cached_tokens == 0
    causes = (f"made by {tiny()}, not {tiny(seed=1)}.", "with bits unset, not 8.", "with KV bits unset, not 8.")
    assert [cause in notice for cause, notice in zip(causes, notices(), strict=True)] == [True] * 3


def test_an_empty_chat_round_trips(tiny, tmp_path, notices):
    session = edgespec.load(tiny())
    session.chat(system="Hi").save(tmp_path / "empty.edgespec")
    resumed = session.resume(tmp_path / "empty.edgespec")
    assert (resumed.system, resumed.messages, notices()) == ("Hi", (), [])


def test_generated_ids_are_kept_where_tokenizing_their_text_would_give_others(tiny):
    session, script = scripted(tiny())
    chat = session.chat()
    stream = chat.stream("go")
    script.start, script.tokens = chat.context_tokens, [*b"<|im_start|>", 0xFF, END]
    assert last(stream).text == "<|im_start|>\ufffd"
    assert computed(chat.send("on")) == turn("on") - 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template_opens", [False, True])
def test_thinking_is_kept_apart_and_a_template_that_drops_it_costs_only_the_tail(tmp_path, kind, template_opens):
    template = TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n{% endif") if template_opens else TEMPLATE
    write_tokenizer(make_model(tmp_path, kind), template, [*SPECIAL, "<think>", "</think>"])
    session, script = scripted(tmp_path)
    chat = session.chat()
    stream = chat.stream("a long question " * 4)
    script.start = chat.context_tokens
    script.tokens = [*([] if template_opens else [THINK, 10]), *b"hmm, well\n", UNTHINK, *b"\n\nYes.", END]
    chunks = list(stream)
    assert ["".join(chunk.thinking for chunk in chunks), "".join(chunk.text for chunk in chunks)] == [
        "hmm, well",
        "Yes.",
    ]
    assert (chat.messages[1].thinking, chat.messages[1].content) == ("hmm, well", "Yes.")
    chat.save(tmp_path / "chat.edgespec")
    for each in (chat, session.resume(tmp_path / "chat.edgespec")):
        assert computed(each.send("on")) <= OPENING + len("Yes.") + turn("on") + 2


def test_a_chat_that_outgrows_the_context_keeps_its_system_prompt_and_all_its_text(tiny, notices):
    session = edgespec.load(tiny("qwen3_5", max_position_embeddings=400))
    chat = session.chat(system="Be brief.", **SETTINGS)
    replies = [chat.send(f"question {number}") for number in range(16)]
    assert len(chat.messages) == 32
    assert all(len(reply.tokens) == 12 and reply.stats.prompt_tokens <= 388 for reply in replies)
    assert chat._replier.sequence.state.tokens[:17] == [START, *b"system\nBe brief."]
    assert 1 <= len(notices()) <= 3
    assert f"its first {chat.conversation.first_in_view} messages" in notices()[-1]
    assert replies[-1].tokens == fresh(session, chat)


def test_a_refused_request_leaves_the_chat_as_it_was(tiny):
    chat = edgespec.load(tiny(max_position_embeddings=200)).chat(**SETTINGS)
    with pytest.raises(UsageError, match="no message to answer"):
        chat.regenerate()
    chat.send("first")
    before = chat.conversation
    for request, cause in (
        (lambda: chat.stream(" \n"), "empty"),
        (lambda: chat.stream("x" * 300), "has 319 tokens, but the context holds 200"),
        (lambda: chat.stream("x" * 2**20), "at least .* tokens, but the context holds 200"),
        (lambda: chat.stream("x" * (2**26 + 1)), "limit of 64 MiB"),
        (lambda: chat.stream("\ud800"), "not valid Unicode"),
        (lambda: chat.stream("hi", temperature=-1), "temperature must be"),
        (lambda: chat.stream("hi", temp=1), "no setting called 'temp'"),
        (lambda: chat.stream("hi", logit_bias={10**6: 1}), "token 1000000"),
        (lambda: chat.edit(1, "hi"), "not one of this chat's user messages"),
    ):
        with pytest.raises(InputError, match=cause):
            request()
    assert (chat.conversation, computed(chat.send("second"))) == (before, turn("second"))


def test_a_new_request_ends_a_stream_that_was_left_open(tiny):
    chat = edgespec.load(tiny()).chat(**SETTINGS)
    stream = chat.stream("first")
    shown = "".join(next(stream).text for _ in range(4))
    chat.send("second")
    assert (chat.messages[1].content, chat.messages[1].finish_reason, list(stream)) == (shown, "cancelled", [])


@pytest.mark.parametrize(
    ("template", "said", "prompt"),
    [
        (None, "no chat template", "System: Be brief.\n\nUser: hi\n\nAssistant:"),
        (
            "{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}{{ messages[0].content }}",
            "takes no system prompt",
            "Be brief.\n\nhi",
        ),
    ],
)
def test_a_missing_or_strict_template_is_worked_around_and_said(tmp_path, notices, template, said, prompt):
    write_tokenizer(make_model(tmp_path), template)
    chat = edgespec.load(tmp_path).chat(system="Be brief.")
    chat.stream("hi")
    assert bytes(chat._replier.sequence.state.tokens).decode() == prompt
    assert [said in notice for notice in notices()] == [True]


@pytest.mark.parametrize("way", ["resume", "use_caches"])
def test_caches_from_a_file_are_shared_only_within_the_chats_scope(tiny, tmp_path, way):
    with edgespec.load(tiny()) as session, session.chat(**SETTINGS) as chat:
        chat.send(SECRET)
        chat.save(tmp_path / "state")
    with edgespec.load(tiny()) as session:
        chat = session.resume(tmp_path / "state") if way == "resume" else session.chat(chat.conversation)
        chat.scope = "mine"
        if way == "use_caches":
            chat.use_caches(tmp_path / "state")
        chat.close()
        others, own = (session.submit(SECRET, scope=scope, max_tokens=1).result() for scope in ("", "mine"))
    assert others.stats.cached_tokens == 0 < own.stats.cached_tokens


def test_a_comparison_takes_no_cached_prompt_from_another_scope(tiny):
    with edgespec.load(tiny()) as session:
        with session.chat(**SETTINGS) as chat:
            chat.send(SECRET)
        reopened = session.chat(chat.conversation)
        assert reopened.compare().plain.stats.cached_tokens > 0
        reopened.scope = "other"
        assert reopened.compare().plain.stats.cached_tokens == 0
