"""`schema=` takes a pydantic model, and a reply gives its answer as an object."""

import dataclasses
import datetime
import json
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Literal

import pydantic
import pytest

import edgespec
from edgespec import InputError, Library, ParseError, Settings, UsageError
from tests.chat.dialects import call_in
from tests.chat.test_tools import WEATHER, weather


class Stop(pydantic.BaseModel):
    city: str
    day: datetime.date = pydantic.Field(alias="on")

    @pydantic.field_validator("city")
    @classmethod
    def is_named(cls, city):
        if not city.istitle():
            raise ValueError("a name begins with a capital")
        return city


@dataclasses.dataclass
class Switch:
    state: Literal["on", "off"]
    level: Literal[1, 2]


TEXT = '{"city": "Oslo", "on": "2026-05-17"}'
OSLO = Stop(city="Oslo", on=datetime.date(2026, 5, 17))


@pytest.mark.parametrize(
    ("schema", "text", "parsed"),
    [(Stop, TEXT, OSLO), (list[Stop], f"[{TEXT}]", [OSLO]), ({}, TEXT, json.loads(TEXT)), ("{}", "null", None)],
)
def test_a_reply_is_parsed_as_its_schema_was_given_and_thinking_is_no_part_of_it(actor, schema, text, parsed):
    reply = actor("tagged").says(f"<think>{{Hm.}}</think>\n\n{text}").chat().send("Where?", schema=schema, think=True)
    assert (reply.thinking, reply.parsed) == ("{Hm.}", parsed)
    assert not {"schema", "earlier_text"} & json.loads(json.dumps(reply.to_dict())).keys()


def test_a_random_model_writes_only_a_types_own_keys_in_a_batch_and_with_a_drafter(tiny):
    requests = [{"prompt": "Set it.", "seed": seed} for seed in range(4)]
    settings = {"schema": Switch, "temperature": 1, "max_tokens": 200, "draft_tokens": 3}
    plain, drafted = (
        list(edgespec.load(tiny(), draft=draft).generate(requests, **settings)) for draft in ("none", tiny())
    )
    assert [Switch(**json.loads(reply.text)) for reply in plain] == [reply.parsed for reply in drafted]


def test_a_reply_that_was_cut_short_is_parsed_whole_once_it_has_been_continued(actor):
    model = actor("tagged")
    chat = model.says(TEXT).chat(think=False)
    cut = chat.send("Where?", schema=Stop, max_tokens=12)
    with pytest.raises(ParseError, match=r"cut short.*max_tokens"):
        _ = cut.parsed
    *_, last = chat.continue_reply()
    assert (cut.text + last.reply.text, last.reply.parsed) == (TEXT, OSLO)


@pytest.mark.parametrize(
    ("line", "settings", "error", "message"),
    [
        ("1234", {"schema": int, "max_tokens": 2}, ParseError, "cut short"),
        ("1234", {"schema": int, "stop": "3"}, ParseError, "cut short by stop"),
        (call_in("tagged"), {"schema": Stop, "tools": [WEATHER]}, ParseError, "calls a tool"),
        (TEXT.lower(), {"schema": Stop}, ParseError, r"not a valid Stop \(city: .*begins with a capital\)"),
        (TEXT, {}, UsageError, "no schema"),
    ],
)
def test_a_reply_with_no_object_says_why_and_is_kept(actor, line, settings, error, message):
    chat = actor("tagged").says(line).chat(think=False, **settings)
    reply = chat.send("Where?")
    with pytest.raises(error, match=message):
        _ = reply.parsed
    assert chat.messages[-1].content == reply.text


def test_the_answer_after_a_function_has_run_is_parsed(actor):
    chat = actor("tagged").says(call_in("tagged"), TEXT).chat(tools=[weather], schema=Stop, think=False)
    assert chat.send("Where?").parsed == OSLO


def test_a_stored_chat_keeps_the_json_schema_and_takes_the_model_again(actor, tmp_path):
    session = actor("tagged").says(*[TEXT] * 5)
    with Library() as library:
        chat = library.track(session.chat(schema=Stop, think=False))
        assert chat.send("Where?").parsed == OSLO
        chat.save(tmp_path / "chat")
        for again in (session.resume(tmp_path / "chat"), session.chat(library.load(library.id_of(chat)))):
            assert again.conversation == chat.conversation
            assert again.send("And then?").parsed == json.loads(TEXT)
            assert again.send("And last?", schema=Stop).parsed == OSLO


def test_a_reply_that_was_stopped_while_it_read_a_long_file_says_so(tiny):
    cancel, log = threading.Event(), edgespec.Attachment("log.txt", "The tide came in.\n" * 500)
    cancel.set()
    reply = edgespec.load(tiny(), context=2048).chat().send("When?", files=[log], schema=Stop, cancel=cancel)
    with pytest.raises(ParseError, match="cancelled"):
        _ = reply.parsed


def test_settings_that_went_through_asdict_keep_the_json_schema(actor):
    settings = dataclasses.asdict(Settings(schema=Stop, think=False))
    assert actor("tagged").says(TEXT).chat().send("Where?", **settings).parsed == json.loads(TEXT)


@pytest.mark.parametrize("schema", [OSLO, subprocess.Popen, Callable[[], int]])
def test_what_is_no_type_that_json_can_hold_is_refused(schema):
    with pytest.raises(InputError, match=r"^schema must be"):
        Settings(schema=schema)


def test_a_plain_schema_needs_no_pydantic():
    program = (
        "import sys; from edgespec import Reply, Settings, Stats\n"
        "schema = Settings(schema={}).schema\n"
        "reply = Reply(text='7', tokens=[], finish_reason='eos', seed=0, stats=Stats(), schema=schema)\n"
        "print(reply.parsed, 'pydantic' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "7 False\n"
