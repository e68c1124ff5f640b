import json

import pytest

from edgespec import Conversation, InputError, Message, export_conversation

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
