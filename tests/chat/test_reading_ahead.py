"""A message is prefilled while it is typed. That changes only how soon the reply begins."""

from types import SimpleNamespace

import mlx.core as mx
import pytest

import edgespec
from edgespec import Attachment, Library, Picture
from edgespec.models import memory
from edgespec.models.runners.fused import FusedRunner
from edgespec.models.runners.stock import StockRunner
from edgespec.models.vision.encoder import Encoder
from edgespec.session.saving.state_file import read_state
from edgespec.session.scheduling import idle_chunks
from tests.drafters.test_translated import make_twin
from tests.oracle.harness import each_case
from tests.seeing import drawing, make_seeing_model, saved
from tests.session.test_memory import WIDE, price, squeeze
from tests.session.test_same_answer import assert_same
from tests.tiny import TEMPLATE, make_model, write_tokenizer

SETTINGS = {"max_tokens": 8, "temperature": 1, "seed": 2, "logprobs": 3, "draft_tokens": 3}
SETTINGS |= {"logit_bias": dict.fromkeys(range(97, 123), 50)}
FILE = Attachment("notes.txt", " ".join(f"note {number}" for number in range(40)))
QUESTION = "Which note is the last one?"
MESSAGE = Attachment.join(QUESTION, [FILE])
TAIL = len(" one?") + len("..") + len(".assistant.")  # the last word, and the template's tokens after it
KINDS = ["llama", "gemma3", "qwen3_5", "mamba2"]


def read_ahead(chat, text="", **options):
    """Returns how many steps it took."""
    return next(steps for steps in range(500) if not chat.read_ahead(text, **options))


def unread(reply):
    return reply.stats.prompt_tokens - reply.stats.cached_tokens


def arrays_in(path):
    file = read_state(path)
    return {(section, name): each.tolist() for section in file.sections for name, each in file.read(section).items()}


@pytest.fixture
def passes(monkeypatch):
    """Returns the number of rows that the target, or else the draft model, was given in each pass."""
    seen = {}
    for runner in (FusedRunner, StockRunner):

        def run(self, batch, taps=(), run=runner.run):
            seen.setdefault(self, []).append(sum(rows.tokens.size for rows in batch))
            return run(self, batch, taps)

        monkeypatch.setattr(runner, "run", run)

    def of(session, drafter=None):
        scheduler = session._engine.scheduler
        return seen.setdefault((scheduler.drafters[drafter] if drafter else scheduler).model.runner, [])

    return of


@pytest.mark.parametrize("kind", KINDS)
def test_typing_reads_each_token_once_and_leaves_the_reply_as_it_was(tiny, either_backend, passes, kind):
    def replies(ahead):
        with edgespec.load(tiny(kind), draft="ngram", prefix_cache_bytes=0) as session:
            chat, replies = session.chat(system="Be brief.", **SETTINGS), []
            passes(session).clear()
            for files in ([FILE], []):
                for typed in range(0, len(QUESTION) + 1, 3) if ahead else ():
                    read_ahead(chat, Attachment.join(QUESTION[:typed], files))
                replies.append(chat.send(Attachment.join(QUESTION, files), draft_tokens=0))
            return replies, sum(passes(session))

    (early, early_rows), (late, late_rows) = replies(True), replies(False)
    for reply, plain in zip(early, late, strict=True):
        assert_same(reply, plain, exact=plain.stats.exact)
        assert unread(reply) == TAIL < unread(plain)
    assert early_rows == late_rows


@pytest.mark.parametrize("kind", KINDS)
def test_whatever_changes_before_it_is_sent_the_reply_is_the_same(tiny, either_backend, monkeypatch, kind):
    monkeypatch.setattr("edgespec.drafters.cache._MOST_READ", 1000)  # so that both chats' drafters read everything
    changes = [
        lambda chat: chat.send(QUESTION),
        lambda chat: chat.send(MESSAGE.replace("Which", "What")),
        lambda chat: setattr(chat, "system", "Be kind.") or chat.send(MESSAGE),
        lambda chat: list(chat.regenerate(seed=5))[-1].reply,
        lambda chat: list(chat.edit(0, "Good day to you"))[-1].reply,
        lambda chat: list(chat.continue_reply())[-1].reply,
        lambda chat: chat.close() or chat.send(MESSAGE),
    ]
    with edgespec.load(tiny(kind), draft=tiny(kind), prefix_cache_bytes=0) as session:
        first = session.chat(**SETTINGS)
        first.send("Good morning to you")
        for change in changes:
            with first.branch() as early, first.branch() as late:
                assert read_ahead(early, MESSAGE)
                assert_same(reply := change(early), plain := change(late), exact=session.exact)
                assert unread(reply) <= unread(plain) and reply.stats.acceptance == plain.stats.acceptance


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_a_changed_word_does_not_cost_the_file(tiny, kind):
    chat = edgespec.load(tiny(kind), draft="none").chat(**SETTINGS)
    read_ahead(chat, MESSAGE)
    assert unread(chat.send(MESSAGE.replace("the last", "a good"))) < len(QUESTION) + TAIL


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
@pytest.mark.parametrize("question", ["", QUESTION])
def test_a_file_is_read_to_its_end_whether_or_not_a_question_follows(tiny, kind, question):
    chat = edgespec.load(tiny(kind), draft="none").chat(**SETTINGS)
    read_ahead(chat, files_only := Attachment.join("", [FILE]))
    assert chat.send(Attachment.join(question, [FILE])).stats.cached_tokens == len(f".user.{files_only}")


def test_chunks_are_short_and_a_request_goes_first(tiny, passes):
    session = edgespec.load(tiny(), draft="none")
    chat = session.chat(**SETTINGS)
    passes(session).clear()
    assert chat.read_ahead(MESSAGE) and passes(session) == [16]
    job = session.submit({"prompt": [1, 2, 3]}, raw=True, **SETTINGS | {"max_tokens": 4})
    while session.activity.waiting or session.activity.running:
        assert chat.read_ahead(MESSAGE)
    assert len(job.result().tokens) == 4 and max(passes(session)[1:]) < 16
    assert read_ahead(chat, MESSAGE) and not read_ahead(chat, MESSAGE)


def test_a_chunk_s_size_follows_its_time():
    assert [idle_chunks.next_rows(64, seconds) for seconds in (1e-6, 0.19, 0.39, 60)] == [80, 64, 32, 16]


@pytest.mark.parametrize("attached", ["file", "picture"])
def test_quick_steps_of_few_rows_do_not_make_a_later_chunk_long(tmp_path, monkeypatch, passes, attached):
    session = edgespec.load(make_seeing_model(tmp_path, "idefics3"), draft="none")
    chat, rows = session.chat(**SETTINGS), passes(session)
    ticks = iter(range(10**6))
    clock = SimpleNamespace(perf_counter=lambda: sum(rows) * 0.01 + next(ticks) * 1e-6)  # 100 rows a second
    monkeypatch.setattr(idle_chunks, "time", clock)
    rows.clear()
    for words in range(12 if attached == "file" else 0):
        read_ahead(chat, "a " * words)
    read_ahead(chat, MESSAGE, images=[saved(drawing())] if attached == "picture" else [])
    assert sum(rows) > len(FILE.text) and max(rows) == 16


def test_a_chat_without_its_cache_is_read_and_is_not_read_again_after_another(tiny, passes):
    with edgespec.load(tiny(), draft="none") as earlier, earlier.chat(**SETTINGS) as chat:
        chat.send(MESSAGE)
    session = edgespec.load(tiny(), draft="none")
    with session.chat(chat.conversation) as reopened:
        read_ahead(reopened)
    assert sum(passes(session)) > len(MESSAGE)
    with session.chat(chat.conversation) as reopened:
        assert not read_ahead(reopened)
        assert unread(reopened.send(" one?")) == TAIL


@pytest.mark.parametrize("translated", [False, True])
@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_the_draft_model_has_no_backlog_left(tiny, tmp_path, either_backend, passes, kind, translated):
    session = edgespec.load(tiny(kind), draft=make_twin(tmp_path, kind) if translated else tiny(kind))
    chat = session.chat(**SETTINGS)
    passes(session, "model").clear()
    for text in (Attachment.join("", [FILE]), MESSAGE):
        read_ahead(chat, text)
    assert len(MESSAGE) - 2 * TAIL < sum(passes(session, "model")) < len(MESSAGE) + TAIL
    passes(session, "model").clear()
    reply = chat.send(MESSAGE, max_tokens=4)
    assert reply.stats.acceptance == 1 and sum(passes(session, "model")) < 3 * TAIL


@each_case("drafts", one_target=True)
def test_a_trained_drafter_has_no_backlog_left_and_drafts_the_same(case, tmp_path):
    session = case.load(tmp_path, prefix_cache_bytes=0)
    early, late = (session.chat(max_tokens=12, draft_tokens=3) for _ in range(2))
    text = "1 2 3 4 5 6 7 8 " * 6 + "9"
    read_ahead(early, text)
    stream = early.stream(text)
    state, (name,) = early._replier.sequence.state, session.drafters
    assert state.caches.length > 32 and state.caches.drafts[name].backlog(state.context(name)) <= 4
    reply, plain = list(stream)[-1].reply, late.send(text)
    assert (reply.tokens, reply.stats.accepted) == (plain.tokens, plain.stats.accepted) and reply.stats.drafted
    ours, theirs = (chat._replier.sequence.state.caches.drafts[name].export() for chat in (early, late))
    assert ours.keys() == theirs.keys() and all(mx.allclose(ours[key], theirs[key], atol=0.1) for key in ours)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "gemma3"])
def test_a_picture_is_encoded_once_though_the_text_changes_meanwhile(tmp_path, monkeypatch, family):
    begun, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, *given: begun.append((self, given[0])) or encode(self, *given))
    folder, pictures = make_seeing_model(tmp_path, family), [Picture.read(saved(drawing()))]
    chat = edgespec.load(folder, draft=folder).chat(**SETTINGS)
    for typed in range(len(QUESTION)):
        chat.read_ahead(QUESTION[:typed], images=pictures)
    read_ahead(chat, QUESTION, images=pictures)
    of_target = [digest for encoder, digest in begun if encoder is begun[0][0]]
    assert len(set(of_target)) == len(of_target) < len(begun)
    begun.clear()
    reply = chat.send(QUESTION, images=pictures)
    assert unread(reply) == TAIL and not begun
    plain = edgespec.load(folder, draft="none").chat(**SETTINGS).send(QUESTION, images=pictures)
    assert_same(reply, plain, exact=plain.stats.exact)


def test_a_chat_that_outgrows_the_context_is_read_as_it_will_be_seen(tiny, notices):
    chat = edgespec.load(tiny(), draft="none", context=512).chat(**SETTINGS)
    chat.send("Hello there, " * 20)
    before = chat.conversation
    assert not read_ahead(chat, MESSAGE * 2) and read_ahead(chat, MESSAGE)
    assert chat.conversation == before and not notices()
    assert unread(chat.send(MESSAGE)) == TAIL and chat.conversation.first_in_view == 2 and len(notices()) == 1


# Nothing that was not sent is stored


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("translated", [False, True])
def test_a_state_file_does_not_depend_on_what_was_typed(tiny, tmp_path, either_backend, kind, translated):
    draft = [make_twin(tmp_path / "twin", kind) if translated else tiny(kind), "ngram"]

    def files(secret):
        with edgespec.load(tiny(kind), draft=draft) as session, session.chat(**SETTINGS) as chat:
            chat.send("Good morning")
            assert read_ahead(chat, f"My password is {secret * 40} you see")
            for name in ("typed", "sent"):
                if name == "sent":
                    chat.send("My name is Al", draft_tokens=0)
                chat.save(tmp_path / name)
                yield read_state(tmp_path / name).record["sequence"], arrays_in(tmp_path / name)

    assert list(files("a")) == list(files("b"))


def test_the_library_and_the_shared_counts_learn_nothing(tiny, tmp_path):
    session = edgespec.load(tiny(), draft="ngram")
    with Library(tmp_path) as library, library.track(session.chat(**SETTINGS)) as chat:
        assert read_ahead(chat, MESSAGE)
        assert library.leave(chat) and not library.chats() and not chat.context_tokens
    assert not list(tmp_path.rglob("*.edgespec"))
    assert not any(session._engine.scheduler.drafters["ngram"]._counts._seen)


@pytest.mark.parametrize("closed", [False, True])
def test_what_is_read_stays_in_the_chat_s_scope(tiny, closed):
    session = edgespec.load(tiny(), draft="none")
    chat = session.chat(**SETTINGS)
    chat.scope = "own"
    read_ahead(chat, MESSAGE)
    if closed:
        chat.close()
    cached = [session.submit(MESSAGE, scope=scope, **SETTINGS).result().stats.cached_tokens for scope in ("", "own")]
    assert cached[0] == 0 and cached[1] > len(FILE.text)


# Memory and errors


def test_it_takes_no_memory_from_another_chat(tiny, either_backend, notices):
    session = edgespec.load(tiny(**WIDE), draft="none")
    squeeze(session, 1.5 * price(session, 600))
    other, chat = session.chat(**SETTINGS), session.chat(**SETTINGS)
    other.send("b" * 560)
    assert not read_ahead(chat, MESSAGE)
    assert other.send("more").stats.cached_tokens > 560
    other.close()
    assert read_ahead(chat, MESSAGE) and not session.activity.prefix_cache_bytes and not notices()


def test_it_gives_way_before_any_chat_and_does_not_begin_again(tiny, either_backend, notices):
    session = edgespec.load(tiny(**WIDE), draft="none")
    memory.evict_all()
    other, chat = session.chat(**SETTINGS), session.chat(**SETTINGS)
    other.send("b" * 200)
    read_ahead(chat, MESSAGE)
    assert session._engine.evict_idle() and not read_ahead(chat, MESSAGE) and not notices()
    assert other.send("more").stats.cached_tokens > 200 and chat.send(MESSAGE).stats.cached_tokens == 0


def test_a_failure_is_silent_and_is_not_tried_again(tiny, monkeypatch, notices):
    session = edgespec.load(tiny(), draft="none")
    chat, tries = session.chat(**SETTINGS), []
    assert chat.read_ahead(MESSAGE)

    def fail(*arrays):
        tries.append(1)
        raise RuntimeError("[metal::malloc] Attempting to allocate too much")

    with monkeypatch.context() as patch:
        patch.setattr(mx, "eval", fail)
        assert not chat.read_ahead(MESSAGE) and not chat.read_ahead(MESSAGE) and len(tries) == 1
    assert not any(chat.read_ahead(QUESTION, **wrong) for wrong in ({"images": [b"?"]}, {"temperature": -1}))
    assert chat.send(MESSAGE).tokens == session.chat(**SETTINGS).send(MESSAGE).tokens and not notices()


def test_a_notice_waits_for_the_request_that_it_concerns(tmp_path, notices):
    write_tokenizer(make_model(tmp_path), "{{ raise_exception('no') if messages[0].role == 'system' }}" + TEMPLATE)
    chat = edgespec.load(tmp_path, draft="none").chat(system="Be brief.", **SETTINGS)
    assert read_ahead(chat, QUESTION) and not notices()
    chat.send(QUESTION)
    assert ["takes no system prompt" in notice for notice in notices()] == [True]


def test_the_drafters_can_change_and_the_session_close_meanwhile(tiny):
    session = edgespec.load(tiny(), draft="none")
    chat = session.chat(**SETTINGS)
    read_ahead(chat, MESSAGE)
    session.set_draft(tiny())
    assert read_ahead(chat, MESSAGE) and unread(chat.send(MESSAGE)) == TAIL and read_ahead(chat, QUESTION)
    session.close()
    chat.close()
    with pytest.raises(edgespec.UsageError, match="closed"):
        chat.read_ahead(QUESTION)
