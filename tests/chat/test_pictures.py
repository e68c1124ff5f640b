import json
import re
import shutil
import sqlite3
import threading
from dataclasses import replace
from pathlib import Path

import pillow_heif
import pytest
from PIL import Image, PngImagePlugin

import edgespec
from edgespec import Conversation, Library, Message, Picture
from edgespec.models.vision.encoder import Encoder
from edgespec.pictures import without_metadata
from tests.seeing import IMAGE, drawing, make_seeing_model, saved
from tests.test_pictures import distance
from tests.tiny import END

ONE, TWO = (Picture.read(saved(drawing(seed))) for seed in (0, 1))
SETTINGS = {"max_tokens": 8, "logit_bias": {END: float("-inf")}}
KINDS = ("idefics3", "qwen3_5", "gemma3")  # fused, recurrent with three axes, and windowed with rows that see ahead


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return {family: make_seeing_model(tmp_path_factory.mktemp(family), family) for family in KINDS}


@pytest.fixture
def session(seeing):
    with edgespec.load(seeing["idefics3"], draft="none") as session:
        yield session


@pytest.fixture
def encoded(monkeypatch):
    """The parts of pictures that a tower has begun on."""
    digests, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, *given: digests.append(given[0]) or encode(self, *given))
    return digests


def asking(*parts, role="user"):
    listed = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": part.data_url}}
        for part in parts
    ]
    return {"role": role, "content": listed}


def tokens_of(session, *messages, **settings):
    return next(session.generate([{"messages": list(messages)}], **SETTINGS | settings)).tokens


def talk(session, **settings):
    chat = session.chat(**SETTINGS, temperature=0.7, seed=1, **settings)
    turns = [("What is it?", [ONE]), ("And this? And this?", [TWO]), ("Why?", [])]
    return [chat.send(text, images=images) for text, images in turns]


@pytest.mark.parametrize("family", KINDS)
def test_no_drafter_changes_a_token_after_pictures(family, seeing, tiny):
    with edgespec.load(seeing[family], draft="none") as session:
        plain = [reply.tokens for reply in talk(session)]
        for draft in ("ngram", seeing[family], tiny(seed=1)):
            session.set_draft(draft)
            replies = talk(session, draft_tokens=3)
            assert [reply.tokens for reply in replies] == plain
            assert any(reply.stats.drafted for reply in replies)


@pytest.mark.parametrize("family", KINDS)
def test_a_draft_model_that_sees_agrees_with_itself_through_edits_and_a_resume(family, seeing, tmp_path):
    with edgespec.load(seeing[family], draft=seeing[family]) as session:
        chat = session.chat(**SETTINGS, draft_tokens=3, image_tiles=1)
        replies = [chat.send("What is it?", images=[ONE]), chat.send("And this?", images=[TWO])]
        replies.append([*chat.edit(2, "Or this?", images=[ONE])][-1].reply)
        chat.save(tmp_path / "a.edgespec")
        replies.append([*session.resume(tmp_path / "a.edgespec").edit(2, "Or that?")][-1].reply)
    assert [reply.stats.acceptance for reply in replies] == [1] * 4


def test_a_draft_model_that_cannot_see_is_given_the_text(seeing, tiny):
    def first_draft(text, images):
        with edgespec.load(seeing["idefics3"], draft=tiny(seed=1)) as session:
            drawn = []
            runner = session._engine.scheduler.drafters["model"].model.runner
            runner.run = lambda batch, run=runner.run: drawn.extend(batch[0].tokens.tolist()) or run(batch)
            session.chat(max_tokens=2, draft_tokens=1).send(text, images=images)
            return drawn

    assert first_draft("What is it?", [ONE]) == first_draft("What is it?", [])


@pytest.mark.parametrize("family", KINDS)
def test_a_follow_up_an_edit_a_branch_and_a_resume_encode_nothing_again(family, seeing, encoded, tmp_path):
    with edgespec.load(seeing[family], draft="none") as session:
        chat = session.chat(**SETTINGS)
        rows = chat.send("What?", images=[ONE]).stats.prompt_tokens - len("What?\nassistant\n") - 3
        count = len(encoded)
        chat.save(tmp_path / "a.edgespec")
        more = chat.branch().send("Why?")
        edited = [*chat.edit(0, "Who?")][-1].reply
        assert edited.tokens == tokens_of(session, asking(ONE, "Who?"))
    with edgespec.load(seeing[family], draft="none") as session:
        resumed = session.resume(tmp_path / "a.edgespec").send("Why?")
    assert resumed.tokens == more.tokens
    assert min(reply.stats.cached_tokens for reply in (more, edited, resumed)) >= rows
    assert len(encoded) == count > 0


@pytest.mark.parametrize("family", KINDS)
def test_two_pictures_under_the_same_placeholders_never_share_a_cache(family, seeing):
    requests = [{"messages": [asking("Look at this one. " * 4, picture, "What?")]} for picture in (ONE, TWO, ONE)]
    with edgespec.load(seeing[family], draft="none", prefix_cache_bytes=0) as session:
        alone = [next(session.generate([request], **SETTINGS, logprobs=0)).logprobs for request in requests]
    assert alone[0] == alone[2] != alone[1]
    with edgespec.load(seeing[family], draft="none") as session:
        for _ in ("together", "from the prefix cache"):
            replies = list(session.generate(requests, **SETTINGS, logprobs=0))
            for reply, expected in zip(replies, alone, strict=True):
                assert [row.logprob for row in reply.logprobs] == pytest.approx(
                    [row.logprob for row in expected], abs=1e-4
                )
        assert replies[1].stats.cached_tokens > 72


@pytest.mark.parametrize("family", KINDS)
def test_with_pinned_chunks_a_prefix_is_shared_past_its_picture_and_changes_no_number(family, seeing, monkeypatch):
    monkeypatch.setenv("EDGESPEC_BACKEND", "mlx")
    short, long, longer = ([asking("a" * 117, ONE, "b" * count)] for count in (30, 170, 180))

    def last_reply(*conversations):
        with edgespec.load(seeing[family], draft="none", exact=True) as session:
            for messages in conversations:
                (reply,) = session.generate([{"messages": messages}], max_tokens=2, logprobs=0, image_tiles=1)
        return reply

    shared = last_reply(short, long, longer)
    assert shared.stats.cached_tokens == 256
    assert shared.logprobs == last_reply(longer).logprobs


def test_a_reply_is_cancelled_between_two_layers_of_the_tower_and_goes_on_later(session, encoded):
    chat, cancel = session.chat(**SETTINGS), threading.Event()
    for chunk in chat.stream("What?", images=[ONE], cancel=cancel):
        if encoded:
            cancel.set()
        read = chunk.prompt_read
    assert (chunk.reply.finish_reason, len(encoded)) == ("cancelled", 1)
    assert read < 12
    assert [*chat.regenerate()][-1].reply.tokens == tokens_of(session, asking(ONE, "What?"))


@pytest.mark.parametrize("drafts", [False, True])
def test_a_scope_cannot_tell_by_the_speed_that_another_has_shown_a_picture(seeing, encoded, drafts):
    folder, counts = next(iter(seeing.values())), []
    with edgespec.load(folder, draft=folder if drafts else "none", prefix_cache_bytes=0) as session:
        for scope in ("one", "another", "one"):
            encoded.clear()
            with session.chat(max_tokens=3, image_tiles=1, draft_tokens=1) as chat:
                chat.scope = scope
                chat.send("What?", images=[ONE])
            counts.append(len(encoded))
    assert counts == [1 + drafts, 1 + drafts, 0]


def test_a_cap_on_the_tiles_holds(session, encoded):
    counts = []
    for cap in (None, 7, 6, 4, 1):
        encoded.clear()
        tokens_of(session, asking(Picture.read(drawing(cap or 0)), "What?"), image_tiles=cap)
        counts.append(len(encoded))
    assert counts == [7, 7, 5, 1, 1]


def test_pictures_keep_their_places_in_the_text(session):
    first, second = tokens_of(session, asking("A", ONE, "B", TWO)), tokens_of(session, asking(ONE, TWO, "AB"))
    assert first != second == session.chat(**SETTINGS).send("AB", images=[ONE.data, drawing(1)]).tokens


def test_the_marker_is_only_text_when_a_user_or_the_model_writes_it(session):
    chat = session.chat(max_tokens=2)
    assert chat.send("What is <image>?", images=[ONE], logit_bias={IMAGE: 99}).tokens == [IMAGE, IMAGE]
    assert chat.send("And <image>?").tokens


def test_a_picture_in_a_tools_result_is_seen(session):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}
    first, second = (
        tokens_of(session, asking("Look"), call, asking("Here", picture, role="tool") | {"tool_call_id": "1"})
        for picture in (ONE, TWO)
    )
    assert first != second


def test_a_request_has_at_most_32_pictures_and_a_chat_drops_its_oldest(session, notices):
    with pytest.raises(edgespec.InputError, match="33 pictures, over the limit of 32"):
        tokens_of(session, asking(*[ONE] * 33))
    chat = session.chat(max_tokens=1, image_tiles=1)
    for _ in range(2):
        chat.send("What?", images=[ONE] * 20)
    assert "no longer sees its first 2 messages" in notices()[-1]


def test_a_model_that_cannot_see_names_one_that_can_and_the_message_is_kept(tiny, notices):
    with edgespec.load(tiny(), draft="none") as session:
        chat = session.chat(**SETTINGS)
        with pytest.raises(edgespec.InputError, match=r"cannot see pictures.*SmolVLM"):
            chat.send("What?", images=[ONE])
        assert chat.messages == (Message("user", "What?", images=[ONE]),)
        assert chat.send("Never mind.").tokens
        assert "cannot see the chat's pictures" in notices()[-1]
        with pytest.raises(edgespec.InputError, match="cannot see"):
            tokens_of(session, asking(ONE, "What?"))


def test_a_model_that_cannot_see_is_told_of_pictures_in_earlier_messages_and_in_a_tools_result(tiny, notices):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}
    line = "[A picture that you cannot see.]\n"
    with edgespec.load(tiny(), draft="none") as session:
        later = {"role": "assistant", "content": "No."}, asking("Why?")
        assert tokens_of(session, asking(ONE, "What?"), *later) == tokens_of(session, asking(line + "What?"), *later)
        assert "cannot see the chat's pictures" in notices()[-1]
        assert tokens_of(session, asking("Look"), call, asking("Here", ONE, role="tool") | {"tool_call_id": "1"})
        assert tokens_of(session, asking("Look"), call, asking("Here", role="tool"), asking(ONE))


def test_a_picture_of_a_shape_that_the_model_cannot_take_is_refused_only_when_it_is_sent(seeing, notices):
    strip, later = Picture.read(Image.new("RGB", (900, 2))), ({"role": "assistant", "content": "No."}, asking(ONE))
    with edgespec.load(seeing["qwen3_5"], draft="none") as session:
        with pytest.raises(edgespec.InputError, match="200"):
            tokens_of(session, asking(strip))
        told = tokens_of(session, asking("[A picture that you cannot see.]\n"), *later)
        assert tokens_of(session, asking(strip), *later) == told
    assert "cannot take the shape" in notices()[-1]


def test_a_request_with_too_many_pictures_in_its_history_keeps_the_newest(session, notices):
    def reply(*oldest):
        first = Message("user", "").with_parts([*oldest, *[ONE] * 12, "These?"])
        messages = [first, Message("assistant", "Yes."), Message("user", "And these?", images=[ONE] * 20)]
        return next(session.generate([{"messages": messages}], max_tokens=1, logprobs=0, image_tiles=1))

    shortened, expected = reply(TWO, TWO), reply("[An earlier picture that is no longer shown.]\n" * 2)
    assert expected.stats.prompt_tokens == shortened.stats.prompt_tokens
    assert expected.logprobs[0].logprob == pytest.approx(shortened.logprobs[0].logprob, abs=1e-4)
    assert ["only the newest" in said for said in notices()] == [True]


def test_a_damaged_tower_fails_only_the_requests_with_pictures(seeing, tmp_path):
    folder = shutil.copytree(seeing["idefics3"], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["intermediate_size"] = 8
    (folder / "config.json").write_text(json.dumps(config))
    with edgespec.load(folder, draft="none") as session:
        failed, answered = session.generate([{"messages": [asking(ONE)]}, "Hi"], return_errors=True, **SETTINGS)
    assert "vision tower" in str(failed)
    assert answered.tokens


SHOWN = Conversation(
    messages=(
        Message("user", "").with_parts(["First ", ONE, " then ", TWO]),
        Message("assistant", "Two."),
        Message("user", "", images=[ONE]),
    )
)


def as_exported(name, picture):
    return picture if name == "a.edgespec" else without_metadata(picture)


@pytest.mark.parametrize("name", ["a.edgespec", "a.json"])
def test_an_export_carries_its_pictures_in_their_places(name, tmp_path):
    edgespec.export_conversation(SHOWN, tmp_path / name)
    messages = [replace(each, images=[as_exported(name, it) for it in each.images]) for each in SHOWN.messages]
    assert edgespec.import_conversations(tmp_path / name) == ([Conversation(messages=messages)], [])
    assert [distance(as_exported(name, each), each.pixels()) for each in (ONE, TWO)] == [0, 0]


@pytest.mark.parametrize("name", ["a.edgespec", "a.md"])
def test_a_state_file_and_markdown_hold_each_picture_once(name, tmp_path):
    edgespec.export_conversation(SHOWN, tmp_path / name)
    held = (tmp_path / name).read_bytes()
    assert [held.count(as_exported(name, each).data_url.partition(",")[2].encode()) for each in (ONE, TWO)] == [1, 1]


def exif_with(place):
    exif = Image.Exif()
    exif[0x0112], exif[0x8825] = 6, {0x001C: place}  # on its side, and the GPS area's name
    return exif.tobytes()


def png_text(place):
    info = PngImagePlugin.PngInfo()
    info.add_text("Location", place.decode())
    return info


PLACE = b"Rue Secrete"


@pytest.mark.parametrize(
    ("format", "metadata"),
    [
        *((format, {"exif": exif_with(PLACE)}) for format in ("JPEG", "PNG", "WEBP", "HEIF")),
        *((format, {"xmp": b"<x>%s</x>" % PLACE}) for format in ("JPEG", "WEBP", "HEIF")),
        *((format, {"comment": PLACE}) for format in ("JPEG", "GIF")),
        ("PNG", {"pnginfo": png_text(PLACE)}),
        *((format, {}) for format in ("JPEG", "PNG")),  # after its end, as a motion photo has a video
    ],
)
def test_markdown_and_json_leave_out_where_a_picture_was_taken(format, metadata, tmp_path):
    if format == "HEIF":
        pillow_heif.from_pillow(drawing(size=(160, 96))).save(tmp_path / "a.heic", **metadata)
        picture = Picture.read(tmp_path / "a.heic")
    else:
        picture = Picture.read(saved(drawing(size=(160, 96)), format, **metadata) + (b"" if metadata else PLACE))
    assert PLACE in picture.data
    conversation = Conversation(messages=[Message("user", "").with_parts(["See ", picture, " here"])])
    for name in ("a.md", "a.json"):
        edgespec.export_conversation(conversation, tmp_path / name)
        (shared,) = map(Picture.from_data_url, re.findall(r'data:image[^"\s]+', (tmp_path / name).read_text()))
        assert PLACE not in shared.data and shared.size == picture.size and distance(shared, picture.pixels()) < 3
    assert edgespec.import_conversations(tmp_path / "a.json")[0][0].messages[0].parts == ["See ", shared, " here"]
    edgespec.export_conversation(conversation, tmp_path / "a.edgespec")
    assert edgespec.import_conversations(tmp_path / "a.edgespec") == ([conversation], [])


def test_a_saved_chat_outlives_the_file_of_its_picture_and_keeps_its_cache(session, tmp_path):
    (tmp_path / "a.png").write_bytes(ONE.data)
    with Library(tmp_path) as library:
        chat = library.track(session.chat(**SETTINGS))
        chat.send("What?", images=tmp_path / "a.png")
        [*chat.edit(0, "What?", images=[TWO])]
    (tmp_path / "a.png").unlink()
    with Library(tmp_path) as library:
        assert library.open(1, session).context_tokens == chat.context_tokens
        assert [each.messages[0].images for each in (library.load(1), *library.earlier_versions(1))] == [(TWO,), (ONE,)]


def test_a_library_of_version_1_takes_pictures_once_each_and_erases_them_with_their_last_chat(tmp_path):
    file = Path(shutil.copy(Path(__file__).parent / "version_1" / "chats.sqlite", tmp_path))

    def count():
        with sqlite3.connect(file) as sql:
            (kept,) = sql.execute("SELECT count(*) FROM pictures").fetchone()
        sql.close()
        return kept

    with Library(tmp_path) as library:
        old = [library.load(each.id) for each in library.chats()]
        both, one = library.add_all([SHOWN, Conversation(messages=SHOWN.messages[2:])])
        library.delete(both.id)
        assert (library.load(both.id), count()) == (SHOWN, 2)
        library.empty_trash()
        assert (library.load(one.id).messages[0].images, count()) == ((ONE,), 1)
        assert [library.load(each.id) for each in library.chats()[1:]] == old
    assert (ONE.data in file.read_bytes(), TWO.data in file.read_bytes()) == (True, False)
