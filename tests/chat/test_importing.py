import io
import json
import shutil
import zipfile

import pytest
from PIL import Image

from edgespec import (
    Attachment,
    Conversation,
    InputError,
    Message,
    Picture,
    export_conversation,
    import_conversations,
    limits,
)

ASK, ANSWER = "Where is 東京?", "In Japan 🦉\u2028really."
TURNS = (Message("user", ASK), Message("assistant", ANSWER, thinking="Easy."))


def lines(*values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def parts(text):
    return [{"type": "text", "text": text}]


def node(parent, role, content, **more):
    content = {"content_type": "text", "parts": content} if isinstance(content, list) else content
    return {"parent": parent, "message": {"author": {"role": role}, "content": content, **more}}


OPENAI = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": parts(ASK)},
    {"role": "assistant", "content": ANSWER, "reasoning_content": "Easy."},
]
SHAREGPT = {
    "system": "Be brief.",
    "conversations": [{"from": "human", "value": ASK}, {"from": "gpt", "value": f"<think>\nEasy.</think>\n{ANSWER}"}],
}
CHATGPT = {
    "title": "Tokyo",
    "current_node": "answer",
    "mapping": {
        "root": {"parent": None, "message": None},
        "hidden": node("root", "user", ["About me"], metadata={"is_visually_hidden_from_conversation": True}),
        "system": node("hidden", "system", ["Be brief."]),
        "ask": node("system", "user", [{"content_type": "image_asset_pointer"}, ASK]),
        "abandoned": node("ask", "assistant", ["In China."]),
        "thoughts": node("ask", "assistant", {"content_type": "thoughts", "thoughts": [{"content": "Easy."}]}),
        "call": node("thoughts", "assistant", ["search()"], recipient="web"),
        "result": node("call", "tool", ["Japan"]),
        "answer": node("result", "assistant", [ANSWER]),
    },
}
STEPS = [
    {"type": "contentBlock", "style": {"type": "thinking"}, "content": parts("Easy.")},
    {"type": "contentBlock", "content": parts(ANSWER)},
    {"type": "debugInfoBlock"},
]
LM_STUDIO = {
    "name": "Tokyo",
    "systemPrompt": "An earlier one, over which the chat's own wins.",
    "perChatPredictionConfig": {"fields": [{"key": "llm.prediction.systemPrompt", "value": "Be brief."}]},
    "messages": [
        {"currentlySelected": "0", "versions": [{"role": "user", "content": parts(ASK)}, {"role": "user"}]},
        {"currentlySelected": 1, "versions": [{"role": "assistant"}, {"role": "assistant", "steps": STEPS}]},
    ],
}
LLAMA = {
    "conv": {"name": "Tokyo", "currNode": 3},
    "messages": [
        {"id": 3, "parent": 2, "role": "assistant", "content": ANSWER, "reasoningContent": "Easy."},
        {"id": 1, "parent": 0, "role": "system", "content": "Be brief."},
        {"id": 2, "parent": 1, "role": "user", "content": ASK, "extra": [{"type": "IMAGE"}]},
        {"id": 4, "parent": 2, "role": "assistant", "content": "In China."},
    ],
}
LLAMA_LINES = lines(
    {"type": "session", **LLAMA["conv"]}, *({"type": "message", "message": message} for message in LLAMA["messages"])
)
FILES = {  # name: (text, conversations)
    "openai array": (json.dumps(OPENAI, indent=1), 1),
    "openai object": (lines({"messages": OPENAI}), 1),
    "openai objects": (lines([{"messages": OPENAI}] * 2), 2),
    "openai arrays by line": (lines(OPENAI, OPENAI), 2),
    "openai objects by line": (lines(*[{"messages": OPENAI}] * 3), 3),
    "openai messages by line": (lines(*OPENAI), 1),
    "openai batch": (lines(*[{"custom_id": "a", "method": "POST", "body": {"messages": OPENAI}}] * 2), 2),
    "lmsys": (lines({"conversation": OPENAI}), 1),
    "sharegpt.com": (lines({"system": "Be brief.", "items": SHAREGPT["conversations"]}), 1),
    "sharegpt": (lines([SHAREGPT]), 1),
    "sharegpt by line": (lines(SHAREGPT, SHAREGPT), 2),
    "chatgpt": (lines([CHATGPT, {"mapping": dict(reversed(CHATGPT["mapping"].items()))}]), 2),
    "lm studio": (lines(LM_STUDIO), 1),
    "llama.cpp": (lines(LLAMA), 1),
    "llama.cpp array": (lines([LLAMA, LLAMA]), 2),
    "llama.cpp by line": (LLAMA_LINES * 2, 2),
}


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return path


@pytest.mark.parametrize("name", FILES)
def test_every_format_is_told_by_content_however_it_was_saved(imported, name):
    text, count = FILES[name]
    clean = imported(text)
    assert [(found.system, found.messages) for found in clean[0]] == [("Be brief.", TURNS)] * count
    untidy = "\r\n" + text.replace("\n", "\r\n \r\n")
    for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        assert imported(untidy.encode(encoding)) == clean


def test_titles_are_kept_and_what_is_left_out_is_said(imported):
    conversations, skipped = imported(
        lines(CHATGPT, LM_STUDIO, LLAMA, {"messages": [{"role": "user"}]}, 7) + '{"messages": [{"ro'
    )
    assert [conversation.title for conversation in conversations] == ["Tokyo"] * 3
    abandoned = ((TURNS[0], Message("assistant", "In China.")),)
    assert [each.history and each.history.versions for each in conversations] == [abandoned, None, abandoned]
    assert sorted(skipped) == [
        "Skipped conversations with no text: 1.",
        "Skipped entries that are not conversations: 1.",
        "Skipped images and other attachments: 2.",
        "Skipped messages with no text: 3.",
        "Skipped tool calls and results: 2.",
        "Skipped unreadable parts: 1. Line 6 is not valid JSON.",
    ]


@pytest.mark.parametrize("wrapped", [False, True])
def test_chatgpts_citations_and_preambles_are_not_part_of_an_answer(imported, wrapped):
    cited = (
        '\ue203Most \ue200entity\ue202["place","coasts",0]\ue201 get two.\ue204 \ue200cite\ue202turn0\ue201【4:0†a】'
    )
    mapping = {
        "ask": node(None, "user", ["Tides?"]),
        "aside": node("ask", "assistant", ["Looking."], metadata={"is_thinking_preamble_message": True}),
        "answer": node("aside", "assistant", [cited]),
    }
    (found,), skipped = imported(
        lines({"conversations": [{"mapping": mapping}]} if wrapped else [{"mapping": mapping}])
    )
    assert (found.messages[1:], skipped) == ((Message("assistant", "Most coasts get two.", thinking="Looking."),), [])


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ("Two :contentReference[oaicite:3]{index=3}.", "Two."),
        ("Two&#8203;``【oaicite:0】``&#8203;【11†(Tides)】.", "Two."),
        ("Two. \ue200filecite\ue202turn0file0\ue201 \ue200cite\ue202tur", "Two."),
        ("See \ue200url\ue202the tables\ue202turn0\ue201.", "See the tables."),
        ("Ask \ue200new\ue202{}\ue201.", "Ask **a pilot**."),
        ('Here:\n:::writing{variant="email" id="1"}\nDear Sea,\n:::\nGood?', "Here:\nDear Sea,\nGood?"),
        (":::note\nPlain 【text】\n:::", ":::note\nPlain 【text】\n:::"),
    ],
)
def test_chatgpts_marks_of_every_age_leave_only_words(imported, written, plain):
    references = [{"matched_text": "\ue200new\ue202{}\ue201", "alt": "**a pilot**"}]
    mapping = {"a": node(None, "assistant", [written], metadata={"content_references": references})}
    assert imported(lines({"mapping": mapping}))[0][0].messages == (Message("assistant", plain),)


def test_a_chatgpt_reply_in_several_nodes_is_one_message(imported):
    mapping = {
        "me": node(None, "user", {"content_type": "user_editable_context", "user_profile": "A sailor."}),
        "ask": node("me", "user", ["Tides?"], metadata={"attachments": [{"mime_type": "application/pdf"}]}),
        "a": node("ask", "assistant", ["Well."]),
        "b": node("a", "assistant", ["Most co"], metadata={"finish_details": {"type": "max_tokens"}}),
        "c": node("b", "assistant", ["asts get two."]),
    }
    (found,), skipped = imported(lines({"mapping": mapping}))
    assert [message.content for message in found.messages] == ["Tides?", "Well.\n\nMost coasts get two."]
    assert skipped == ["Skipped custom instructions: 1.", "Skipped images and other attachments: 1."]


@pytest.mark.parametrize(
    "written",
    [
        "\n<think>Easy.</think>Two.",
        "[THINK]Easy.[/THINK]Two.",
        "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant<|channel|>final<|message|>Two.",
        "<<<reasoning_content_start>>>Easy.<<<reasoning_content_end>>>\n\nTwo.",
    ],
)
def test_thinking_that_was_stored_between_marks_is_thinking(imported, written):
    (found,), _ = imported(lines({"role": "assistant", "content": written}))
    assert found.messages == (Message("assistant", "Two.", thinking="Easy."),)


def test_a_reply_that_holds_its_calls_and_results_becomes_several_messages(imported):
    inline = (
        'Wait.\n<<<AGENTIC_TOOL_CALL_START>>>\n<<<TOOL_NAME:f>>>\n<<<TOOL_ARGS_START>>>{"x": 1}<<<TOOL_ARGS_END>>>\n2\n'
        "<<<AGENTIC_TOOL_CALL_END>>>\nTwo."
    )
    blocks = [
        [*parts("Wait."), {"type": "toolCallRequest", "toolCallRequestId": "m-0", "name": "f", "parameters": {"x": 1}}],
        [{"type": "toolCallResult", "toolCallRequestId": "m-0", "content": "2"}],
        parts("Two."),
    ]
    version = {"role": "assistant", "steps": [{"type": "contentBlock", "content": block} for block in blocks]}
    llama = {"conv": {}, "messages": [{"id": "m", "role": "assistant", "content": inline}]}
    call = {"id": "m-0", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    expected = (
        Message("assistant", "Wait.", tool_calls=(call,)),
        Message("tool", "2", tool_call_id="m-0"),
        Message("assistant", "Two."),
    )
    found, skipped = imported(lines(llama, {"messages": [{"versions": [version]}]}))
    assert ([each.messages for each in found], skipped) == ([expected] * 2, [])


def test_llama_cpps_files_and_pictures_stay_attached(imported):
    picture = Picture.read(Image.new("RGB", (2, 2)))
    extra = [{"type": "TEXT", "name": "a.txt", "content": "Notes"}, {"type": "IMAGE", "base64Url": picture.data_url}]
    (found,), _ = imported(
        lines({"conv": {}, "messages": [{"id": 1, "role": "user", "content": "Hi", "extra": extra}]})
    )
    assert Attachment.split(found.messages[0].content) == ("Hi", (Attachment("a.txt", "Notes"),))
    assert found.messages[0].images == (picture,)


def test_calls_and_results_are_read_from_sharegpt_and_llama_cpp(imported):
    call = {"name": "f", "arguments": {"x": 1}}
    turns = [{"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "2"}]
    messages = [
        {"id": 1, "role": "assistant", "toolCalls": json.dumps([{"function": call}])},
        {"id": 2, "role": "tool", "content": "2"},
    ]
    found, skipped = imported(
        lines({"conversations": turns, "tools": '[{"name": "f"}]'}, {"conv": {}, "messages": messages})
    )
    assert (found[0].messages, len(found[0].tools), skipped) == (found[1].messages, 1, [])
    called, result = found[0].messages
    assert (called.tool_calls[0]["function"], result) == (call | {"arguments": '{"x": 1}'}, Message("tool", "2"))


def test_a_cycle_in_a_tree_ends(imported):
    mapping = {"a": node("b", "user", ["Hi"]), "b": node("a", "assistant", ["Hello"])}
    assert [message.content for message in imported(lines({"mapping": mapping}))[0][0].messages] == ["Hi", "Hello"]


def test_zips_and_their_unpacked_folders_are_searched_for_conversations(tmp_path):
    chatgpt = {f"x/conversations-00{n}.json": lines([CHATGPT]) for n in range(2)} | {"user.json": "{}", "a.png": "\0"}
    llama = {"a.jsonl": LLAMA_LINES, "b.jsonl": LLAMA_LINES, "__MACOSX/._a.jsonl": "\0"}
    portal = {"Activity/Conversations__1-chatgpt-0001.zip": zipped(io.BytesIO(), chatgpt).getvalue(), "b.json": "{}"}
    for number, members in enumerate((chatgpt, llama, portal)):
        shutil.unpack_archive(zipped(tmp_path / "export", members), tmp_path / str(number), "zip")
        for name in ("export", str(number)):
            conversations, skipped = import_conversations(tmp_path / name)
            assert [conversation.messages for conversation in conversations] == [TURNS] * 2
            assert not any("unreadable" in sentence or "entries" in sentence for sentence in skipped)


def test_the_size_limit_counts_unpacked_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "IMPORT_BYTES", 2**20)
    with pytest.raises(InputError, match="unpacked, is over the limit of 1 MiB"):
        import_conversations(zipped(tmp_path / "bomb", {"a.json": " " * 2**19, "b.json": " " * (2**19 + 1)}))


@pytest.mark.parametrize(
    "content",
    ["", "Dear diary", "{}", "[]", "null", "[" * 100_000, b"\0\1\2", b"PK\3\4 cut", f"[\n{json.dumps(OPENAI[1])}\n"],
    ids=lambda content: repr(content[:10]),
)
def test_a_file_without_a_whole_conversation_is_refused(imported, content):
    with pytest.raises(InputError, match="file"):
        imported(content)


@pytest.mark.parametrize("suffix", [".json", ".edgespec"])
def test_an_export_imports_as_it_was(tmp_path, suffix):
    messages = (*TURNS, Message("system", "Now be rude."), Message("user", "a\0b \ud83e\r\n"))
    conversation = Conversation(messages=messages, system="Be brief.", title="Tokyo")
    export_conversation(conversation, tmp_path / f"chat{suffix}")
    assert import_conversations(tmp_path / f"chat{suffix}") == ([conversation], [])


def test_a_part_with_no_type_is_its_text_or_is_counted_as_left_out(imported):
    content = [{"type": None, "text": ASK, "image_url": None}, {"image": "cat.jpg"}]
    [found], skipped = imported(json.dumps({"messages": [{"role": "user", "content": content}]}))
    assert found.messages == (Message("user", ASK),)
    assert "1" in str(skipped) and "attachments" in str(skipped)
