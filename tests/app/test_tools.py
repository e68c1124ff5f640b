"""The Tools page, and the question before each call."""

import json

import pytest

from edgespec import Conversation, Message, Settings, export_conversation
from tests.app.test_keyboard import check
from tests.chat.dialects import Actor, write_dialect
from tests.chat.test_mcp import KEY, calling, results
from tests.mcp_server import TEXT, calls, entry


@pytest.fixture
def actor(user, tmp_path, monkeypatch):
    """Its session is made on the engine's thread, by the window's own load."""
    folder, made = write_dialect(tmp_path / "model", "tagged"), []
    monkeypatch.setattr(
        "edgespec.chat.pool.load", lambda *_, **__: made.append(Actor(folder, monkeypatch)) or made[0].session
    )
    monkeypatch.setattr("app.model_host.ModelHost.read_ahead", lambda *_: False)  # which would use up its lines
    user.load(str(folder))
    user.workspace.configure(None, Settings(think=False))
    return made[0]


def add(user, text):
    user.find("Servers as JSON").setPlainText(text)
    user.click("Add and Start")


def test_servers_are_added_and_each_call_is_allowed_denied_or_stopped(user, actor, tmp_path):
    user.click("Tools")
    add(user, "notes")
    user.until(lambda: user.sees("not valid JSON"))
    add(user, json.dumps({"mcpServers": {"kit": entry(tmp_path, API_KEY=KEY), "gone": {"command": "no-such-one"}}}))
    user.until(lambda: user.sees("9 tools") and user.sees("no-such-one was not found"))
    stored = user.workspace.library.folder / "mcp.json"
    assert stored.stat().st_mode & 0o777 == 0o600 and not user.find("Servers as JSON").toPlainText()
    check(user)
    user.click("Remove gone")
    user.press("Esc")

    actor.says(calling("echo", text="<b>\u202e") + calling("draw") + calling("echo", text="again"), "Done.")
    user.send("Go", wait=False)
    assert user.find("Arguments of the call").toPlainText() == '{\n  "text": "<b>\\u202e"\n}'
    assert list(user.workspace.statuses.values()) == ["Needs your approval"] and calls(tmp_path) == []
    check(user)
    user.click("Always for this tool")
    user.until(lambda: user.sees("Run kit/draw?"))
    user.click("Deny")
    user.until_idle()
    assert calls(tmp_path) == ["echo", "echo"] and "denied" in results(user.saved())[1] and user.replies() == ["Done."]

    actor.says(calling("echo", text="third"))
    user.click("Regenerate")
    user.until(lambda: user.sees("may have made the call already"))
    user.press("Esc")
    user.until_idle()
    assert len(calls(tmp_path)) == 2 and not user.all("Allow") and user.all("Continue")

    user.click("Tools")
    user.click("Ask again for echo of kit")
    assert not user.sees("Always allowed")
    user.click("Use kit")
    user.press("Esc")
    actor.says("None.")
    user.send("Which tools?")
    assert user.saved().tools == ()
    user.restart()
    user.click("Tools")
    user.until(lambda: user.sees("Off"))
    assert list(json.loads(stored.read_text())["mcpServers"]) == ["kit"]


def test_an_imported_chat_keeps_its_own_tools_and_a_call_of_one_runs_nothing(user, actor, tmp_path):
    own = {"type": "function", "function": {"name": "echo", "description": "Mine.", "parameters": TEXT}}
    messages = Message("user", "Hi"), Message("assistant", "Hello.")
    export_conversation(Conversation(messages=messages, title="Old", tools=(own,)), tmp_path / "old.edgespec")
    user.drop(tmp_path / "old.edgespec")
    user.until(lambda: user.replies() == ["Hello."])
    user.workspace.configure(None, Settings(think=False))
    user.workspace.tools.add(json.dumps({"kit": entry(tmp_path)}))
    user.until(lambda: user.workspace.tools.servers)
    actor.says(calling("echo", text="hi"))
    user.send("Go")
    assert (user.saved().tools[0], len(user.saved().tools), calls(tmp_path)) == (own, 10, [])
    user.workspace.tools.remove("kit")
    actor.says("Yes.")
    user.send("Still there?")
    assert user.saved().tools == (own,)


def pause_once(actor, monkeypatch, when=lambda: True):
    """Memory runs short in mid-reply, while a client's model is in use. The list fills once that has happened."""

    def make_room(*arguments):
        is_short = not asked and when() and any(len(each.state.writer.tokens) > 4 for each in arguments[0])
        return not is_short and real_make_room(*arguments)

    def is_another_model_in_use(_):
        asked.append(True)
        return len(asked) == 1

    scheduler, asked = actor.session._engine.scheduler, []
    real_make_room, scheduler._make_room = scheduler._make_room, make_room
    monkeypatch.setattr("app.model_host.ModelHost._is_another_model_in_use", is_another_model_in_use)
    return asked


def test_a_pause_for_memory_does_not_shorten_the_reply_to_a_tool_s_result(user, actor, tmp_path, monkeypatch):
    asked, call = pause_once(actor, monkeypatch), "Let me see. " + calling("echo", text="hi")
    limit = len(actor.session.encode(call)) + 2
    user.workspace.configure(None, Settings(think=False, max_tokens=limit))
    user.workspace.tools.add(json.dumps({"kit": entry(tmp_path)}))
    user.until(lambda: user.workspace.tools.servers)
    actor.says(call)
    user.send("Go", wait=False)
    user.until(lambda: user.sees("Run kit/echo?") or not user.workspace.job)
    actor.says("z" * 2 * limit)
    user.click("Allow")
    user.until_idle()
    assert asked and len(user.saved().messages[-1].tokens) == limit


def allow_always(user, actor, tmp_path):
    user.workspace.tools.add(json.dumps({"kit": entry(tmp_path)}))
    user.until(lambda: user.workspace.tools.servers)
    actor.says(calling("echo", text="hi"), "Done.")
    user.send("Go", wait=False)
    user.until(lambda: user.sees("Run kit/echo?"))
    user.click("Always for this tool")
    user.until_idle()


def test_a_regeneration_still_asks_after_a_pause_for_memory(user, actor, tmp_path, monkeypatch):
    allow_always(user, actor, tmp_path)
    paused = pause_once(actor, monkeypatch)
    actor.says("Let me see. " + calling("echo", text="hi"))
    user.click("Regenerate")
    user.until(lambda: user.sees("may have made the call already") or len(calls(tmp_path)) > 1)
    assert paused and calls(tmp_path) == ["echo"]
    user.click("Deny")
    user.until_idle()


def test_a_pause_for_memory_gives_no_more_rounds_of_tools(user, actor, tmp_path, monkeypatch):
    allow_always(user, actor, tmp_path)
    paused = pause_once(actor, monkeypatch, when=lambda: len(calls(tmp_path)) > 3)
    actor.says(*["Hm, so. " + calling("echo", text="hi")] * 15)
    user.send("Again")
    assert paused and len(calls(tmp_path)) == 1 + 10


def test_an_edit_of_the_stored_file_by_hand_is_never_written_over(user):
    stored, off = user.workspace.library.folder / "mcp.json", {"command": "no-such-one", "disabled": True}
    user.window.pages.show_tools()
    stored.write_text('{"mcpServers": {"mine": ')
    add(user, json.dumps({"new": off}))
    user.until(lambda: user.sees("Nothing was changed"))
    stored.write_text(json.dumps({"mcpServers": {"mine": off}}))
    user.click("Add and Start")
    user.until(lambda: user.sees("Off"))
    assert list(json.loads(stored.read_text())["mcpServers"]) == ["mine", "new"]
