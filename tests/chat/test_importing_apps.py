"""What Claude, Open WebUI, Jan, ChatGPT and LM Studio keep beyond plain turns."""

import html
import json
import shutil
from dataclasses import replace

import pytest
from PIL import Image

from edgespec import Attachment, History, InputError, Library, Message, Picture, import_conversations
from tests.chat.test_importing import lines, node, parts, zipped

BEGUN, ENDED = 1_700_000_000, 1_700_000_060
PICTURE = Picture.read(Image.new("RGB", (2, 2)))
ASK = Message("user", Attachment.join("When is high tide?", [Attachment("port.txt", "Brest")]))
CALL = {"id": "c1", "type": "function", "function": {"name": "tides", "arguments": '{"port": "Brest"}'}}
TURNS = (
    ASK,
    Message("assistant", "Looking.", thinking="A table <has> it.\nAsk.", tool_calls=(CALL,), model="m"),
    Message("tool", "06:10 & 18:35", tool_call_id="c1"),
    Message("assistant", "At 06:10.", model="m"),
)
HISTORY = History(created=BEGUN, updated=ENDED, versions=((ASK, Message("assistant", "Noon.", model="m")),))
THOUGHT, RESULT, PORT = TURNS[1].thinking, TURNS[2].content, {"port": "Brest"}


def said(uuid, parent, sender, blocks, time="2023-11-14T22:13:20Z", **more):
    return {"uuid": uuid, "parent_message_uuid": parent, "sender": sender, "content": blocks, "created_at": time} | more


def claude(*messages):
    return {"name": "Tides", "model": "m", "created_at": "2023-11-14T22:13:20.000000Z", "chat_messages": [*messages]}


def open_webui(reply, files=()):
    port = {"type": "file", "name": "port.txt", "file": {"data": {"content": "Brest"}}}
    nodes = {
        "q": {"parentId": None, "role": "user", "content": "When is high tide?", "files": [port, *files]},
        "a": {"parentId": "q", "role": "assistant", "model": "m", "timestamp": ENDED, **reply},
        "b": {"parentId": "q", "role": "assistant", "model": "m", "content": "Noon."},
    }
    chat = {"history": {"messages": nodes, "currentId": "a"}, "messages": [nodes["q"], nodes["b"]]}
    return {"title": "Tides", "created_at": BEGUN, "chat": chat | {"params": {"system": "Be brief."}}}


def jan_text(value, kind="text"):
    return {"type": kind, "text": {"value": value, "annotations": []}}


def jan_message(id, role, content, created_at=BEGUN * 1000, **metadata):
    return {
        "id": id,
        "thread_id": "t",
        "role": role,
        "content": content,
        "created_at": created_at,
        "metadata": metadata,
    }


CLAUDE = claude(
    said(
        *("q", "root", "human", parts("When is high tide?")),
        attachments=[{"file_name": "port.txt", "extracted_content": "Brest"}],
        files=[{"file_name": "port.txt"}],
    ),
    said(
        *("a", "q", "assistant"),
        [
            {"type": "thinking", "thinking": THOUGHT},
            *parts("Looking."),
            {"type": "tool_use", "id": "c1", "name": "tides", "input": PORT},
            {"type": "tool_result", "tool_use_id": None, "name": "tides", "content": parts(RESULT)},
            {"type": "token_budget"},
            *parts("\n\nAt 06:10."),
        ],
        "2023-11-14T22:14:20Z",
    ),
    said("b", "q", "assistant", [], text=" Noon."),
)
FOLDED = (
    '<details type="reasoning" done="true" duration="2">\n<summary>Thought for 2 seconds</summary>\n'
    "&gt; A table &lt;has&gt; it.\n&gt; Ask.\n</details>\nLooking.\n"
    f'<details type="tool_calls" done="true" id="c1" name="tides"'
    f' arguments="{html.escape(json.dumps(json.dumps(PORT)))}"'
    f' result="{html.escape(json.dumps(RESULT))}">\n<summary>Tool Executed</summary>\n</details>\nAt 06:10.'
)
OUTPUT = [
    {"type": "reasoning", "content": parts(THOUGHT)},
    {"type": "message", "content": parts("Looking.")},
    {"type": "function_call", "call_id": "c1", "name": "tides", "arguments": json.dumps(PORT)},
    {"type": "function_call_output", "call_id": "c1", "output": parts(RESULT)},
    {"type": "message", "content": parts("At 06:10.")},
]
THREAD = {
    "id": "t",
    "object": "thread",
    "title": "Tides",
    "assistants": [{"model": {"id": "m"}, "instructions": "Be brief."}],
}
JAN_ASK = [jan_text("When is high tide?\n\n[ATTACHED_FILES]\n- file_id: 1, name: port.txt\n[/ATTACHED_FILES]")]
JAN_FILES = {"inline_file_contents": [{"name": "port.txt", "content": "Brest"}]}
JAN_CALL = {"type": "tool_call", "tool_call_id": "c1", "tool_name": "tides", "input": PORT, "output": parts(RESULT)}
JAN_STEPS = [jan_text(THOUGHT, "reasoning"), jan_text("Looking."), JAN_CALL, jan_text("At 06:10.")]
JAN = lines(
    jan_message("q", "user", JAN_ASK, parentId=None, activeChildId="a", **JAN_FILES),
    jan_message("a", "assistant", JAN_STEPS, ENDED * 1000, parentId="q"),
    jan_message("b", "assistant", [jan_text("Noon.")], parentId="q"),
)
EXPORTS = {  # name: (its files, its system prompt)
    "claude": ({"conversations.json": lines([CLAUDE]), "users.json": "[{}]", "projects/p.json": "{}"}, None),
    "open webui, folded": ({"chat-export-1.json": lines([open_webui({"content": FOLDED})])}, "Be brief."),
    "open webui, listed": ({"chat-export-1.json": lines([open_webui({"output": OUTPUT})])}, "Be brief."),
    "jan": ({"threads/t/thread.json": lines(THREAD), "threads/t/messages.jsonl": JAN, "mcp.json": "{}"}, "Be brief."),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_keeps_all_that_a_chat_can_hold_whether_it_is_zipped_or_not(tmp_path, name):
    files, system = EXPORTS[name]
    shutil.unpack_archive(zipped(tmp_path / "export.dms", files), tmp_path / "folder", "zip")
    for path in ("export.dms", "folder", f"folder/{next(iter(files))}"):
        (found,), skipped = import_conversations(tmp_path / path)
        assert (found.title, found.system, found.messages, found.history) == ("Tides", system, TURNS, HISTORY)
        assert (found.model, skipped) == ("", [])  # another app's name for a model is nothing to load


def test_a_library_keeps_an_imports_dates_and_branches_and_a_copy_is_new(imported):
    (found,), _ = imported(lines(CLAUDE))
    with Library() as library:
        saved = library.add(found)
        assert (saved.created, saved.updated, library.load(saved.id)) == (BEGUN, ENDED, found)
        assert [version.messages for version in library.earlier_versions(saved.id)] == list(HISTORY.versions)
        assert library.duplicate(saved.id).created > ENDED


@pytest.mark.parametrize("name", EXPORTS)
def test_a_chat_is_added_once_even_if_it_has_been_changed_here_unless_it_is_in_the_trash(tmp_path, name):
    (found,), _ = import_conversations(zipped(tmp_path / "export.zip", EXPORTS[name][0]))
    with Library() as library:
        (saved,), known = library.add_missing([found, found])
        assert known == [saved]
        library.revert(saved.id, replace(found, messages=(Message("user", "Else."),)))
        assert library.add_missing([found]) == ([], [library.get(saved.id)])
        library.delete(saved.id)
        assert library.add_missing([found]) == (library.chats(), [])


def test_a_chat_that_has_more_or_another_date_or_none_is_added_again(imported):
    (found,), _ = imported(lines(CLAUDE))
    histories = [replace(HISTORY, versions=((ASK, Message("assistant", "Dusk.")),)), History(created=1), None, None]
    others = [replace(found, messages=(*TURNS, ASK)), *(replace(found, history=each) for each in histories)]
    with Library() as library:
        added, known = library.add_missing([found, *others])
        assert (len(added), known) == (6, [])


def test_what_branches_share_is_counted_once_and_a_broken_branch_costs_only_itself(imported):
    chat = open_webui({"content": "At six."}, [{"type": "image", "url": "/api/v1/files/1"}, {"type": "collection"}])
    nodes = chat["chat"]["history"]["messages"]
    nodes["b"]["files"] = [{"type": "image"}]
    nodes["c"] = {"parentId": "q", "role": "assistant", "output": [7]}
    (found,), skipped = imported(lines(chat))
    assert (found.messages[-1].content, found.history.versions) == ("At six.", HISTORY.versions)
    assert sorted(skipped) == ["Skipped images and other attachments: 3.", "Skipped messages on other branches: 1."]


def test_branches_past_the_hundredth_are_counted(imported):
    mapping = {"q": node(None, "user", ["Hi"])} | {f"a{n}": node("q", "assistant", [str(n)]) for n in range(104)}
    (found,), skipped = imported(lines({"mapping": mapping, "current_node": "a0"}))
    assert (len(found.history.versions), skipped) == (100, ["Skipped messages on other branches: 3."])


def test_an_edited_open_webui_reply_has_the_users_words_and_keeps_its_steps_and_a_picture_stays(imported):
    chat = open_webui({"content": "At six.", "output": OUTPUT}, [{"type": "image", "url": PICTURE.data_url}])
    (found,), _ = imported(lines(chat["chat"]))
    steps = replace(TURNS[1], content=""), TURNS[2], replace(TURNS[3], content="At six.")
    assert found.messages == (replace(ASK, images=(PICTURE,)), *steps)


def test_open_webuis_merged_response_follows_the_reply_that_holds_it(imported):
    (found,), _ = imported(lines(open_webui({"content": "At six.", "merged": {"status": True, "content": "Twice."}})))
    assert found.messages[-1].content == "At six.\n\n**Merged response**\n\nTwice."


def test_claudes_text_is_kept_beside_empty_blocks_or_an_empty_newest_branch_and_citations_are_counted(imported):
    cited = [{"type": "text", "text": "Hi", "citations": [{"url": "tides.example"}]}]
    turns = said("q", "root", "assistant", cited), said("a", "q", "assistant", parts(""), text="Noon.")
    (found,), skipped = imported(lines(claude(*turns, said("z", "root", "human", []))))
    assert [message.content for message in found.messages] == ["Hi", "Noon."]
    assert "Skipped sources that replies cite: 1." in skipped


def test_jans_threads_stay_apart_and_its_older_calls_and_unlinked_replies_are_read(tmp_path):
    older = {"tool": CALL, "response": {"content": parts(RESULT)}}
    messages = lines(
        jan_message("q", "user", JAN_ASK, parentId=None, **JAN_FILES),
        jan_message("a", "assistant", [jan_text(f"<think>{THOUGHT}</think>Looking.")], tool_calls=[older]),
        jan_message("r", "user", [jan_text("Thanks.")], parentId="q"),
    )
    files = {"a/messages.jsonl": messages, "a/thread.json": lines(THREAD), "b/messages.jsonl": JAN}
    files |= {"c/thread.json": lines(THREAD | {"id": "other", "title": "Empty"}), "c/messages.jsonl": ""}
    (first, second), skipped = import_conversations(zipped(tmp_path / "threads.zip", files))
    assert first.messages == (*TURNS[:3], Message("user", "Thanks."))
    assert (second.title, len(second.messages), skipped) == ("", 4, ["Skipped conversations with no text: 1."])


def artifact(command, **fields):
    call = {"type": "tool_use", "name": "artifacts", "input": {"id": "x", "command": command, **fields}}
    return [call, {"type": "tool_result", "name": "artifacts", "content": parts("OK")}]


def test_claudes_artifacts_are_part_of_its_replies_as_each_left_them(imported):
    made = artifact("create", type="application/vnd.ant.code", language="python", title="Tide", content="a = 1\nb = 2")
    changes = [*artifact("update", old_str="1", new_str="3"), *artifact("update", old_str="2", new_str="4")]
    tagged = '<antThinking>Prose.</antThinking>\n<antArtifact type="text/markdown" title="Ode">\nO sea\n</antArtifact>'
    replies = [[*parts("Here."), *made], [*changes, *artifact("update", old_str="z")], parts(tagged)]
    (found,), skipped = imported(lines(claude(*(said(None, None, "assistant", blocks) for blocks in replies))))
    assert [(message.thinking, message.content) for message in found.messages] == [
        ("", "Here.\n\n**Tide**\n\n```python\na = 1\nb = 2\n```"),
        ("", "**Tide**\n\n```python\na = 3\nb = 4\n```"),
        ("Prose.", "**Ode**\n\nO sea"),
    ]
    assert skipped == ["Skipped changes to canvases and artifacts that could not be followed: 1."]


def test_an_export_of_emptied_chats_is_refused_as_that(imported):
    with pytest.raises(InputError, match="2 with no text"):
        imported(lines([claude(said("q", None, "human", parts("")))] * 2))


def chatgpt(*messages):
    """Each is a role, a text and the message's other fields."""
    nodes = {n: node(n - 1, role, [text], **more) for n, (role, text, more) in enumerate(messages)}
    return lines({"mapping": {str(n): each | {"parent": str(each["parent"])} for n, each in nodes.items()}})


def canvas(action, key, **arguments):
    name = f"canmore.{action}_textdoc"
    receipt = {"author": {"role": "tool", "name": name}, "metadata": {"canvas": {"textdoc_id": key}}}
    return ("user", "Go on.", {}), ("assistant", json.dumps(arguments), {"recipient": name}), ("tool", "Done.", receipt)


def update(key, pattern, replacement, multiple=False):
    return canvas("update", key, updates=[{"pattern": pattern, "replacement": replacement, "multiple": multiple}])


def test_chatgpts_canvases_are_part_of_its_replies_as_each_left_them(imported):
    export = chatgpt(
        *canvas("create", "ode", name="Ode", type="document", content="O sea,\nO sky"),
        *canvas("create", "code", name="Run", type="code/python", content="pass"),
        *update("ode", r"O (\w+)", r"Dear \1", multiple=True),
        *update("code", ".*", r'print("a\n")', multiple=True),
        *update("ode", "sea.*sky", r"C:\dir"),
    )
    (found,), skipped = imported(export)
    assert skipped == []
    assert [message.content for message in found.messages[1::2]] == [
        "**Ode**\n\nO sea,\nO sky",
        "**Run**\n\n```python\npass\n```",
        "**Ode**\n\nDear sea,\nDear sky",
        '**Run**\n\n```python\nprint("a\\n")\n```',
        "**Ode**\n\nDear C:\\dir",
    ]


def test_a_canvas_is_read_though_its_call_has_bare_line_ends(imported):
    call = ("assistant", '{"type": "document", "content": "O sea,\nO sky"}', {"recipient": "canmore.create_textdoc"})
    assert imported(chatgpt(call))[0][0].messages == (Message("assistant", "O sea,\nO sky"),)


@pytest.mark.parametrize("pattern", ["absent", "(", "(a|aa)+$", "((a{999}){999}){999}", ""])
def test_a_change_to_a_canvas_that_cannot_be_followed_is_counted(imported, pattern):
    made = canvas("create", "a", content="a" * 2000 + "!")
    (found,), skipped = imported(chatgpt(*made, *update("a", pattern, "b" * 1000, multiple=True)))
    assert [message.role for message in found.messages] == ["user", "assistant", "user"]
    assert skipped == ["Skipped changes to canvases and artifacts that could not be followed: 1."]


STATE = {"report_message": node(None, "assistant", ["The moon. \ue200cite\ue202turn0\ue201"])["message"]}
RESEARCH = {"resolved_pineapple_uri": "connectors://connector_openai_deep_research"}


@pytest.mark.parametrize(
    ("text", "sdk"),
    [
        ("", {"widget_state": json.dumps(STATE)}),
        ("", {"widget_state": "{", "tool_response_metadata": {"venus_widget_state": STATE}}),
        (f"The latest state of the widget is: {json.dumps(STATE)}", {}),
    ],
)
def test_a_research_report_is_chatgpts_answer_once(imported, text, sdk):
    holder = ("tool", text, {"metadata": {"chatgpt_sdk": sdk, "is_visually_hidden_from_conversation": True}})
    (found,), skipped = imported(chatgpt(("user", "Why tides?", {}), holder, holder))
    assert (found.messages[1:], skipped) == ((Message("assistant", "The moon."),), [])


@pytest.mark.parametrize(("own", "reply"), [("The moon.", "The moon."), ("Done.", "The moon.\n\nDone.")])
def test_a_reply_that_holds_a_report_keeps_its_own_words(imported, own, reply):
    (found,), _ = imported(chatgpt(("assistant", own, {"metadata": {"venus_widget_state": STATE}})))
    assert found.messages == (Message("assistant", reply),)


def test_a_research_report_that_the_export_lacks_is_counted(imported):
    _, skipped = imported(chatgpt(("user", "Why tides?", {}), ("tool", "", {"metadata": {"chatgpt_sdk": RESEARCH}})))
    assert "Skipped research reports that the export does not hold: 1." in skipped


def test_an_lm_studio_reply_has_no_stray_line_ends_and_keeps_its_indent_model_and_versions(imported):
    steps = [
        {"type": "contentBlock", "style": {"type": "thinking"}, "content": parts("\nEasy.\n")},
        {"type": "contentBlock", "content": [*parts("\n\n    At 06"), *parts(":10.")]},
    ]
    reply = {"role": "assistant", "steps": steps, "senderInfo": {"senderName": "m"}}
    versions = {"versions": [reply, {"role": "assistant", "content": "Noon."}], "currentlySelected": 0}
    (found,), _ = imported(lines({"createdAt": BEGUN * 1000, "messages": [versions]}))
    assert found.messages == (Message("assistant", "    At 06:10.", thinking="Easy.", model="m"),)
    assert found.history == History(created=BEGUN, updated=BEGUN, versions=((Message("assistant", "Noon."),),))


def test_an_unknown_line_of_llama_cpps_does_not_end_its_conversation(imported):
    turns = [{"type": "message", "message": {"id": role, "role": role, "content": "Hi"}} for role in ("user", "tool")]
    (found,), skipped = imported(lines({"type": "session"}, turns[0], {"type": "note"}, turns[1]))
    assert (len(found.messages), skipped) == (2, ["Skipped entries that are not conversations: 1."])


@pytest.mark.parametrize("time", [None, "soon", "1-2", -1, float("nan"), 10**400, 4e9, [1]])
def test_a_time_that_cannot_be_is_left_out(imported, time):
    (found,), _ = imported(lines({"create_time": time, "mapping": {"q": node(None, "user", ["Hi"])}}))
    assert found.history is None


SAMPLES = [  # for the fuzzer
    CLAUDE,
    open_webui({"content": FOLDED}),
    open_webui({"output": OUTPUT}),
    [*map(json.loads, JAN.splitlines()), THREAD],
    json.loads(chatgpt(*canvas("create", "a", content="O sea"), *update("a", "sea", "sky"))),
]
