"""`--mcp` in the terminal."""

import json
import os
import pty
import signal
from dataclasses import replace

import pytest

from edgespec import Message, export_conversation, import_conversations
from edgespec.cli import terminal
from tests.chat.test_mcp import calling
from tests.cli.conftest import assert_refused
from tests.cli.test_tools import actor  # noqa: F401
from tests.mcp_server import calls, entry


@pytest.fixture
def model(actor, tmp_path):  # noqa: F811
    servers = {"kit": entry(tmp_path), "off": {"command": "no-such-program", "disabled": True}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    return actor


def test_generate_runs_only_what_a_flag_allows_and_prints_only_the_answer(edgespec, model, tmp_path):
    model.says("Looking." + calling("echo", text="hi") + calling("draw"), "Done.")
    result = edgespec("generate", "Go", "--mcp", "mcp.json", "--allow-tool", "echo", "--no-think")
    assert (result.out, calls(tmp_path)) == ("Looking.\nDone.\n", ["echo"])
    assert '→ echo({"text": "hi"})' in result.err and "← hi\n" in result.err and "kit/draw was denied" in result.err


def test_a_question_that_would_not_be_seen_is_not_asked(edgespec, model, tmp_path, monkeypatch):
    keyboard, device = pty.openpty()
    monkeypatch.setattr(terminal, "prompt", lambda _: os.write(keyboard, b"y\n"))
    model.says(calling("draw"), "Done.")
    with os.fdopen(device) as stdin, os.fdopen(keyboard):
        result = edgespec("generate", "Go", "--mcp", "mcp.json", "--no-think", stdin=stdin)
    assert calls(tmp_path) == [] and "nobody to ask" in result.err


def test_a_servers_tools_do_not_outlast_it_in_a_resumed_or_exported_chat(edgespec, model, tmp_path):
    first = replace(model.session.chat(tools=[{"name": "echo"}], think=False).conversation, served_tools=("echo",))
    export_conversation(first, tmp_path / "first.state", format="edgespec")
    first = replace(first, messages=(Message(role="user", content="Hi"),))
    export_conversation(first, tmp_path / "chat.json", format="json")
    assert first.tools and not import_conversations(tmp_path / "chat.json")[0][0].tools
    model.says("Again.")
    result = edgespec("generate", "On", "--resume", "first.state", "--save", "second.state")
    assert "Again." in result.out, result.err
    assert not import_conversations(tmp_path / "second.state")[0][0].tools


def test_a_resumed_chat_keeps_its_own_tools_beside_those_of_the_servers(edgespec, model, tmp_path):
    model.session.chat(tools=[{"name": "echo"}], think=False).save(tmp_path / "chat.state")
    model.says(calling("kit_echo", text="served") + calling("draw") + calling("echo"))
    result = edgespec("generate", "Go", "--resume", "chat.state", "--mcp", "mcp.json", "--allow-tool", "kit/*")
    assert calls(tmp_path) == ["echo", "draw"] and "echo" in result.out and "kit_echo" not in result.out


def test_a_terminal_is_asked_and_ctrl_c_there_leaves_a_chat_that_goes_on(edgespec, model, tmp_path, monkeypatch):
    keyboard, device = pty.openpty()
    answers, prompt = [b"a\n", b"\n", None, b"y\n"], terminal.prompt

    def answer(question):
        prompt(question)
        os.write(keyboard, typed) if (typed := answers.pop(0)) else signal.raise_signal(signal.SIGINT)

    def lines(*_):
        os.write(keyboard, b"y\n")  # typed ahead, and so no answer
        model.says(calling("echo", text="\u202e") * 2 + calling("draw") * 2)
        yield from ("Go", "/tools", "/tools ask echo", "/new")
        model.says(calling("echo", text="b"), "Done.")
        yield "Again"

    monkeypatch.setattr(terminal, "prompt", answer)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setattr("edgespec.cli.chat_input.messages", lines)
    with os.fdopen(device) as stdin, os.fdopen(keyboard):
        result = edgespec("chat", "--mcp", "mcp.json", "--no-think", stdin=stdin)
    assert (result.status, answers, calls(tmp_path)) == (0, [], ["echo"] * 3) and result.out.endswith("Done.\n")
    assert 'kit/echo with {\n  "text": "\\u202e"\n}' in result.err and result.err.count("always allowed") == 1
    assert "Stopped." in result.err and result.err.index("← \\u202e") < result.err.index("call kit/draw")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--mcp", "missing.json"), "Cannot read"),
        (("--allow-tool", "echo"), "Give --mcp too"),
        (("--mcp", "mcp.json", "--raw"), "--raw cannot be used with --mcp"),
        (("--mcp", "mcp.json", "--allow-tool", "ecko"), "The tools are: kit/echo"),
    ],
)
def test_a_bad_flag_is_refused(edgespec, model, flags, cause):
    assert_refused(edgespec("generate", "hi", *flags), cause)
