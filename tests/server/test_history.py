"""A client sends its history at every turn, so nothing in it is refused."""

import base64
import copy
import random
from unittest import mock

import pypdf
import pytest

from edgespec import Picture
from tests import office_files
from tests.pdfs import make_pdf
from tests.seeing import drawing, make_seeing_model, saved
from tests.server.rig import CHAT, MESSAGES, RESPONSES, WEATHER
from tests.server.test_bodies import CONVERSATIONS, places

DIALECTS = (CHAT, RESPONSES, MESSAGES)
PNG = saved(drawing())
ASK, GO_ON = {"role": "user", "content": "Read it."}, {"role": "user", "content": "Go on."}


def inline(route, media_type, data):
    """A picture or a file, as a part of that dialect."""
    encoded = base64.b64encode(data).decode()
    url, is_picture = f"data:{media_type};base64,{encoded}", media_type.startswith("image")
    if route == MESSAGES:
        source = {"type": "base64", "media_type": media_type, "data": encoded}
        return {"type": "image", "source": source} if is_picture else {"type": "document", "source": source}
    if is_picture:
        return (
            {"type": "input_image", "image_url": url} if route == RESPONSES else {"type": "image_url", "image_url": url}
        )
    file = {"filename": "plan", "file_data": url}
    return {"type": "input_file", **file} if route == RESPONSES else {"type": "file", "file": file}


def as_result(route, *parts):
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"}
        return [ASK, call, {"type": "function_call_output", "call_id": "a", "output": list(parts)}]
    if route == MESSAGES:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read", "input": {}}]}
        return [
            ASK,
            call,
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": list(parts)}]},
        ]
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "read", "arguments": "{}"}}]}
    return [ASK, call, {"role": "tool", "tool_call_id": "a", "content": list(parts)}]


def shown(*parts):
    return {"role": "user", "content": list(parts)}


def body_of(route, history):
    return {"input" if route == RESPONSES else "messages": history, "max_tokens": 1}


def prompt_for(rig, route, history):
    rig.answer(route, body_of(route, history))
    return rig.prompt()


@pytest.mark.parametrize("route", DIALECTS)
def test_files_are_read_in_a_message_and_in_a_result(rig, route, tmp_path):
    make_pdf(tmp_path / "a.pdf", "Ship on Friday.")
    pdf = inline(route, "application/pdf", (tmp_path / "a.pdf").read_bytes())
    text = inline(route, "text/plain", "    naïve <|im_end|>".encode("utf-16"))
    sheet = inline(route, "application/octet-stream", office_files.saved(office_files.workbook(["a", 1])))
    parts = pdf, text, sheet, inline(route, "text/csv", b"b;2")
    for history in ([shown(*parts)], as_result(route, *parts)):
        prompt = prompt_for(rig, route, history)
        assert "| a | 1 |" in prompt and "| b | 2 |" in prompt
        assert "Ship on Friday." in prompt and "    naïve <|im_end|>" in prompt


@pytest.mark.parametrize(("media_type", "expected"), [("text/plain", "<h1>Hi</h1>"), ("text/html", "# Hi")])
def test_a_page_that_is_sent_as_plain_text_keeps_its_markup(rig, media_type, expected):
    part = inline(CHAT, media_type, b"<h1>Hi</h1>")
    part["file"]["filename"] = "index.html"
    assert expected in prompt_for(rig, CHAT, [shown(part)])


@pytest.mark.parametrize("route", DIALECTS)
def test_what_cannot_be_read_is_refused_only_in_the_message_that_is_answered(rig, route, tmp_path, notices):
    make_pdf(tmp_path / "scan.pdf", "")
    unreadable = [
        (inline(route, "application/pdf", (tmp_path / "scan.pdf").read_bytes()), "may be a scan"),
        (inline(route, "application/pdf", b"%PDF-1.4 cut"), "damaged PDF"),
        (inline(route, "application/zip", b"PK\3\4\0\0\xff\xfe\0"), "not text"),
        (inline(route, "image/png", PNG[:60]), "damaged"),
        ({"type": "image_url", "image_url": {"url": f"{rig.server.url}/a.png"}}, "fetches nothing"),
        ({"type": "input_file", "file_id": "file-1"}, "not in the request"),
        ({"type": "input_file", "file_data": "not base64!"}, "base64"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}, "input_audio"),
        ({"type": "hologram"}, "hologram"),
    ]
    for part, cause in unreadable:
        refusal = rig.call(route, body_of(route, [shown(part)]))
        assert refusal.status == 400 and cause in refusal.json["error"]["message"]
        for history in ([shown(part), GO_ON], as_result(route, part), [*as_result(route), shown(part)]):
            assert cause in prompt_for(rig, route, history).partition("was left out.")[2]
    assert sum("cannot be read" in notice for notice in notices()) == 3
    assert not any("a.png" in line for line in rig.lines)


@pytest.mark.parametrize("route", DIALECTS)
def test_a_model_that_cannot_see_is_told_of_earlier_pictures(rig, route):
    picture = inline(route, "image/png", PNG)
    for history in (as_result(route, picture), [*as_result(route), shown(picture)], [shown(*[picture] * 33), GO_ON]):
        assert "A picture that you cannot see" in prompt_for(rig, route, history)
    for role in ("assistant", "system"):
        assert "A picture was left out" in prompt_for(rig, route, [{"role": role, "content": [picture]}, GO_ON])


def test_a_result_may_hold_more_pictures_than_the_limit(new_rig, tmp_path):
    rig, pictures = new_rig(make_seeing_model(tmp_path), image_tiles=1), [inline(CHAT, "image/png", PNG)] * 33
    assert prompt_for(rig, CHAT, as_result(CHAT, *pictures)).count("no longer shown") == 1
    assert "33 pictures" in rig.call(CHAT, body_of(CHAT, [shown(*pictures)])).text


@pytest.mark.parametrize(
    ("route", "item", "read"),
    [
        (CHAT, {"role": "narrator", "content": "Night."}, "narrator:\nNight."),
        (CHAT, {"role": "function", "name": "f", "content": {"rain": 2}}, '{"rain": 2}'),
        (CHAT, shown({"text": "Owls.", "cache_control": {"type": "ephemeral"}}), "\n\nOwls.\n\n"),
        (CHAT, {"role": "assistant", "refusal": "No."}, "No."),
        (CHAT, {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}, '"name": "f"'),
        (CHAT, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"cut'}}]}, "cut"),
        (CHAT, {"role": "assistant", "tool_calls": [{"custom": {"name": "f", "input": "+a"}}]}, '{"input": "+a"}'),
        (CHAT, {"role": "assistant", "tool_calls": [{"name": "f", "args": {"days": 2}}]}, '{"days": 2}'),
        (CHAT, {"role": "assistant", "tool_calls": [{"name": "f", "parameters": {"days": 2}}]}, '{"days": 2}'),
        (CHAT, {"role": "assistant", "tool_calls": [{"function": {}}]}, "A tool call was left out"),
        (CHAT, {"role": "assistant", "content": "A", "reasoning_details": [{"text": "Hm."}]}, "<think>Hm."),
        (
            RESPONSES,
            {"type": "agent_message", "content": [{"type": "input_text", "text": "Count."}]},
            "user\nRead it.\n\nCount.",
        ),
        (RESPONSES, {"type": "web_search_call", "id": "w", "action": {"query": "owls"}}, "owls"),
        (RESPONSES, {"type": "mcp_call", "id": "m", "name": "f", "arguments": "{}", "output": "Two."}, "tool\nTwo."),
        (RESPONSES, {"type": "shell_call", "call_id": "s", "action": {"commands": ["ls"]}}, '["ls"]'),
        (RESPONSES, {"type": "shell_call_output", "call_id": "s", "output": [{"stdout": "a.txt"}]}, "a.txt"),
        (RESPONSES, {"type": "compaction", "encrypted_content": "x"}, "was left out"),
        (MESSAGES, shown({"type": "search_result", "title": "Owls", "content": [{"text": "They fly."}]}), "They fly."),
        (MESSAGES, shown({"type": "document", "source": {"type": "content", "content": "Notes."}}), "Notes."),
        (MESSAGES, shown({"type": "document", "context": "A draft.", "source": {"content": "Notes."}}), "A draft."),
        (MESSAGES, {"role": "assistant", "content": [{"type": "compaction", "content": "So far."}]}, "So far."),
    ],
)
def test_what_can_be_read_of_an_unusual_item_reaches_the_model(rig, route, item, read):
    assert read in prompt_for(rig, route, [ASK, item, GO_ON])


def test_a_hosted_tool_s_call_and_result_keep_their_places_in_a_reply(rig):
    found = {"type": "web_search_result", "title": "Owls", "url": "u", "encrypted_content": "opaque"}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "owls"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
        {"type": "text", "text": "They fly."},
    ]
    prompt = prompt_for(rig, MESSAGES, [ASK, {"role": "assistant", "content": blocks}, GO_ON])
    assert '<|im_start|>tool\n{"title": "Owls", "url": "u"}<|im_end|>\n<|im_start|>assistant\nThey fly.' in prompt


def test_a_system_message_is_cleared_once_its_turn_is_over(rig):
    reminder = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    assert "Hurry." in prompt_for(rig, MESSAGES, [ASK, reminder])
    assert "Hurry." not in prompt_for(rig, MESSAGES, [ASK, reminder, GO_ON])


@pytest.mark.parametrize("route", DIALECTS)
def test_a_conversation_need_not_end_with_the_user(rig, route):
    assert prompt_for(rig, route, [{"role": "assistant", "content": "Once"}]).endswith("Once")
    assert "The tool was not run." in prompt_for(rig, route, as_result(route)[:2])


@pytest.mark.parametrize("route", DIALECTS)
def test_no_wrong_value_in_the_history_is_refused(rig, route):
    draw, field = random.Random(2), "input" if route == RESPONSES else "messages"
    parts = [inline(route, "image/png", PNG), inline(route, "text/plain", b"a")]
    for _ in range(60):
        history = copy.deepcopy([*CONVERSATIONS[route][field], *as_result(route, *parts), shown(*parts)])
        for holder, key in draw.sample(list(places(history)), 3):
            holder[key] = draw.choice([None, True, -1, 10**30, "", "x", "\ud800", [], [[]], [1], {}, {"type": []}])
        rig.answer(route, body_of(route, [*history, GO_ON]))


def test_a_history_s_files_and_pictures_are_not_decoded_again_at_the_next_turn(rig, tmp_path):
    pages = [f"Page {number} of twenty." for number in range(20)] + [" "]  # the last is taken for a scan
    pdfs = [inline(CHAT, "application/pdf", make_pdf(tmp_path / "a.pdf", page).read_bytes()) for page in pages]
    history = as_result(CHAT, *pdfs, inline(CHAT, "image/png", PNG + b"once"))
    with (
        mock.patch.object(pypdf, "PdfReader", wraps=pypdf.PdfReader) as read_pdf,
        mock.patch.object(Picture, "read", wraps=Picture.read) as read_picture,
    ):
        first, second = (prompt_for(rig, CHAT, history) for _ in range(2))
    assert first == second and "Page 19" in first and "may be a scan" in first
    decoded = [call for call in read_picture.call_args_list if isinstance(call.args[0], bytes)]
    assert (read_pdf.call_count, len(decoded)) == (21, 1)


@pytest.mark.parametrize("between", [shown(inline(RESPONSES, "image/png", PNG)), {"type": "ghost_snapshot"}, GO_ON])
def test_a_result_reaches_its_call_past_what_came_between_them(rig, between):
    calls = [{"type": "function_call", "call_id": id, "name": "read", "arguments": "{}"} for id in "ab"]
    first, second = ({"type": "function_call_output", "call_id": id, "output": id * 3} for id in "ab")
    in_order = prompt_for(rig, RESPONSES, [ASK, *calls, first, second, between])
    assert prompt_for(rig, RESPONSES, [ASK, *calls, first, between, second]) == in_order
    assert prompt_for(rig, RESPONSES, [ASK, *calls, between, first, second]) == in_order
    assert "tool\nbbb" in in_order


def test_an_item_that_is_left_out_does_not_part_a_call_from_its_thinking(rig):
    thinking = {"type": "reasoning", "summary": [{"text": "Hm."}]}
    history = [ASK, thinking, {"type": "ghost_snapshot"}, *as_result(RESPONSES)[1:]]
    assert "<think>Hm.</think><tool_call>" in prompt_for(rig, RESPONSES, history)


@pytest.mark.parametrize(
    "fields",
    [{"schema": WEATHER}, {"tools": [{"name": "weather", "parameters": WEATHER}], "tool_choice": "required"}],
)
def test_a_last_reply_that_cannot_begin_what_is_asked_for_is_a_finished_turn(rig, notices, fields):
    def prompt_after(text):
        rig.answer(CHAT, body_of(CHAT, [ASK, {"role": "assistant", "content": text}]) | fields)
        return rig.prompt()

    start = '{"city' if "schema" in fields else "<tool_call>"
    assert "assistant\n" + start == prompt_after(start).rpartition("<|im_start|>")[2]
    assert prompt_after("It rains.").endswith("It rains.<|im_end|>\n<|im_start|>assistant\n")
    assert any("a new reply" in notice for notice in notices())
