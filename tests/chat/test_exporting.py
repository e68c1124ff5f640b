import json

import pytest

from edgespec import Conversation, InputError, Message, export_conversation, load

MESSAGES = (
    Message("user", "```\nclosed\n```"),
    Message("assistant", "````py\n```\nprint(", thinking="One.\n\nTwo."),
    Message("user", "Go on."),
)
CONVERSATION = Conversation(messages=MESSAGES, system="Be brief.", title="Two\nlines", model="m")


def test_markdown_quotes_thinking_and_closes_a_code_block_that_was_cut_off(tmp_path):
    export_conversation(CONVERSATION, tmp_path / "a.MD")
    assert (tmp_path / "a.MD").read_text().split("\n\n") == [
        *("# Two lines", "## System", "Be brief.", "## User", "```\nclosed\n```", "## Assistant"),
        *("> *Thinking*\n>\n> One.\n>\n> Two.", "````py\n```\nprint(\n````", "## User", "Go on.\n"),
    ]


def test_json_has_openai_style_messages(tmp_path):
    export_conversation(CONVERSATION, tmp_path / "a.md", format="json")
    messages = json.loads((tmp_path / "a.md").read_text())["messages"]
    assert messages[0] == {"role": "system", "content": "Be brief."}
    assert messages[2] == {"role": "assistant", "content": MESSAGES[1].content, "reasoning_content": "One.\n\nTwo."}


def test_an_unknown_format_writes_nothing(tmp_path):
    with pytest.raises(InputError, match="Markdown"):
        export_conversation(CONVERSATION, tmp_path / "a.pdf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.md", "a.json", "a.edgespec"])
def test_an_export_replaces_an_empty_file_or_a_chat_and_nothing_else(tmp_path, name):
    path = tmp_path / name
    path.touch()
    for conversation in (Conversation(), CONVERSATION, Conversation(messages=(Message("user", "Newest"),))):
        export_conversation(conversation, path)
    assert b"Newest" in path.read_bytes()
    path.write_text("# My notes\n")
    with pytest.raises(InputError, match="exists, and is not a"):
        export_conversation(CONVERSATION, path)
    assert path.read_text() == "# My notes\n"


@pytest.mark.parametrize("caches", [True, False])
def test_a_chat_and_a_sequence_are_saved_over_a_state_file_and_nothing_else(tiny, tmp_path, caches):
    (tmp_path / "notes").write_text("My notes")
    with load(tiny()) as session:
        for holder in (session.chat(), session.sequence("Hi")):
            holder.save(tmp_path / "state", caches=caches)
            with pytest.raises(InputError, match="notes exists, and is not a state file"):
                holder.save(tmp_path / "notes", caches=caches)
        assert session.resume_sequence(tmp_path / "state").tokens
    assert (tmp_path / "notes").read_text() == "My notes"
