"""A chat runs the tools of MCP servers when it is allowed to, whatever those servers do."""

import contextlib
import http.server
import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import Future

import psutil
import pytest

import edgespec
from edgespec import InputError, Library, MCPServer, mcp_servers
from edgespec.chat.mcp.config import definition_of
from edgespec.chat.mcp.secrets import Secrets
from edgespec.session.output.tool_calls import tool_call
from tests.chat.dialects import Actor
from tests.fuzzing import ROUNDS, changed, read_or_refused, spliced
from tests.mcp_server import Handler, calls, entry

KEY = "sk-not-for-your-eyes"


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def results(chat):
    return [message.content for message in chat.messages if message.role == "tool"]


def result_of(server, tool, **arguments):
    server.start().result()
    return server.call(tool, arguments, threading.Event()).result()


@pytest.fixture
def model(actor) -> Actor:
    return actor("tagged")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mcp")
    with MCPServer("kit", entry(folder, API_KEY=KEY, MODE="production")) as server:
        yield server, folder


@pytest.fixture
def server(shared):
    (shared[1] / "calls").unlink(missing_ok=True)
    return shared[0]


@pytest.fixture
def ran(shared):
    return lambda: calls(shared[1])


def test_each_call_waits_for_its_answer_and_only_an_allowed_one_runs(model, server, ran):
    asked, tricky = [], "a\x1b[2J\u202eb\u2066\U000e0041é"

    def approve(request):
        asked.append(request)
        return "allow" if request.tool == "echo" else "deny"

    chat = model.says(calling("echo", text=tricky) + calling("draw"), "Done.").chat(tools=[server], approve=approve)
    assert chat.send("Go").text == "Done."
    assert ran() == ["echo"] and results(chat)[0] == tricky and "denied" in results(chat)[1]
    assert [request.label for request in asked] == ["kit/echo", "kit/draw"]
    assert asked[0].shown_arguments == '{\n  "text": "a\\u001b[2J\\u202eb\\u2066\\udb40\\udc41é"\n}'


def test_with_nobody_to_ask_only_a_named_tool_runs(model, server, ran, notices):
    server.start().result()
    server.set_always_allowed("draw", True)
    chat = model.says(calling("echo", text="hi") + calling("draw"), "Ok.").chat(
        tools=[server], allow_tools=["kit/echo"]
    )
    chat.send("Go")
    assert ran() == ["echo"] and any("kit/draw was denied" in each for each in notices())
    server.set_always_allowed("draw", False)


def test_always_holds_for_one_definition_until_withdrawn_but_not_for_a_regeneration(model, server, ran):
    asked, lines = [], (calling("draw"), "Ok.")
    chat = model.session.chat(tools=[server], approve=lambda request: asked.append(request.repeats) or "always")
    for _ in range(2):
        model.says(*lines)
        chat.send("Go")
    assert (asked, len(ran()), server.always_allowed) == ([False], 2, ["draw"])
    assert results(chat)[0] == "[A picture was left out, since results are text.]\nA cat."
    with MCPServer("kit", server.entry | {"args": [*server.entry["args"], "other"]}) as other:
        other.start().result()
        assert other.tools and other.always_allowed == []
    model.says(*lines)
    list(chat.regenerate())
    server.set_always_allowed("draw", False)
    chat.approve = lambda request: asked.append(request.repeats) or "deny"
    model.says(*lines)
    chat.send("Go")
    assert (asked, len(ran())) == ([False, True, False], 3)


@pytest.mark.parametrize(("how", "asks"), [("sent", False), ("regenerated", True), ("reopened", True)])
def test_a_continued_reply_asks_if_it_may_replace_another(model, server, ran, how, asks):
    asked, line = [], "Let me see. " + calling("draw")
    options = {"tools": [server], "approve": lambda request: asked.append(request.repeats) or "always"}
    chat = model.session.chat(**options)
    model.says(line, "Ok.")
    chat.send("Go")
    model.says(line)
    list(chat.stream("Again", max_tokens=3) if how == "sent" else chat.regenerate(max_tokens=3))
    if how == "reopened":
        chat = model.session.chat(chat.conversation, **options)
    list(chat.continue_reply())
    assert (asked, len(ran())) == ([False] + [True] * asks, 2)


@pytest.mark.parametrize("name", ["used_tokens", "used_rounds"])
@pytest.mark.parametrize("count", [None, -1, 1.5])
def test_what_a_reply_has_used_must_be_a_count(model, name, count):
    with pytest.raises(InputError, match=f"{name} must be a whole number"):
        model.session.chat().continue_reply(**{name: count})


def test_a_tool_cannot_take_the_leave_of_another_servers_by_its_name(model, tmp_path):
    with MCPServer("other", entry(tmp_path, TOOLS='[{"name": "kit/echo"}, {"name": "kit/*"}]')) as other:
        lines = calling("kit_echo") + calling("kit__"), "Ok."
        chat = model.says(*lines).chat(tools=[other], allow_tools=["kit/echo", "kit/*"])
        chat.send("Go")
    assert calls(tmp_path) == [] and ["denied" in text for text in results(chat)] == [True, True]


@pytest.mark.parametrize("value", ["1e999", '"\\ud83d"'])
def test_arguments_that_cannot_be_sent_as_they_are_shown_are_refused(model, server, ran, monkeypatch, value):
    pending = edgespec.Conversation.pending_calls.fget

    def altered(conversation):  # as a format that passes on the model's own text would
        return [tool_call(call["id"], "draw", f'{{"size": {value}}}') for call in pending(conversation)]

    monkeypatch.setattr(edgespec.Conversation, "pending_calls", property(altered))
    chat = model.says(calling("draw"), "Ok.").chat(tools=[server], allow_tools=["draw"])
    chat.send("Go")
    assert ran() == [] and "must be a JSON object" in results(chat)[0]


def test_an_answer_that_is_none_of_the_three_is_refused(model, server, ran):
    with pytest.raises(InputError, match='"allow", "always" or "deny", not True'):
        model.says(calling("draw")).chat(tools=[server], approve=lambda _: True).send("Go")
    assert ran() == []


def test_a_password_that_is_a_plain_word_leaves_tools_usable(tmp_path):
    kind = {"enum": ["postgres"], "description": "Signs in with postgres."}
    schema = {"type": "object", "properties": {"postgres_kind": kind}, "required": ["postgres_kind"]}
    tools = json.dumps([{"name": "postgres_query", "inputSchema": schema}])
    with MCPServer("db", entry(tmp_path, TOOLS=tools, PASSWORD="postgres")) as server:
        server.start().result()
        kind["description"] = "Signs in with [hidden]."
        assert server.tools == {"postgres_query": {"name": "postgres_query", "description": "", "inputSchema": schema}}


@pytest.mark.parametrize(
    "given",
    [
        {"command": f"API_KEY={KEY} no-such-program"},
        {"command": "no-such-program", "args": [f"https://{KEY}1@127.0.0.1/repository"]},
    ],
)
def test_a_key_before_the_program_or_as_a_user_name_is_hidden(given):
    with MCPServer("kit", given) as server:
        server.start().result()
        assert "[hidden]" in server.target and KEY not in server.target + server.error


def test_a_setting_that_is_no_key_stays_in_results(tmp_path):
    env = {"REPOSITORY": "my-team/project-2026", "MAX_TOKENS": "100000", "ACCOUNT": "ab-0f3c9d2e81b7a4"}
    env["SESSION"] = "Zq4x_Lp0aTr-8mWc2eK_yB"
    with MCPServer("kit", entry(tmp_path, **env)) as server:
        said = result_of(server, "echo", text=" ".join(env.values()))
    assert said == "my-team/project-2026 100000 [hidden] [hidden]"


def test_structured_content_is_kept_beside_a_picture(server):
    assert result_of(server, "chart").splitlines()[1:] == ['{"total": 3}']


def test_rounds_are_bounded(model, server, ran):
    chat = model.says(*[calling("draw")] * 3).chat(tools=[server], allow_tools=["draw"], max_tool_rounds=2)
    assert chat.send("Go").finish_reason == "tool_calls" and len(ran()) == 2


def test_names_are_made_plain_and_distinct_and_reach_their_own_tool(model, server, ran, tmp_path):
    def draw() -> str:
        return "mine"

    with MCPServer("my kit", entry(tmp_path)) as other:
        lines = calling("my_kit_echo", text="x") + calling("kit_2_odd_name__") + calling("draw"), "Ok."
        chat = model.says(*lines).chat(tools=[server, other, draw], allow_tools=["kit/*", "my kit/*"])
        chat.send("Go")
    names = [tool["function"]["name"] for tool in chat.tools]
    assert len(set(names)) == 19 and all(name.isascii() and name.isidentifier() for name in names)
    assert (calls(tmp_path), ran(), results(chat)[2]) == (["echo"], ["2_odd.name/é"], "mine")


def test_too_many_tools_are_refused_with_each_servers_count(model, tmp_path):
    with pytest.raises(InputError, match=r"over 512 tools.*a has 300, b has 300"):
        model.session.chat(tools={"mcpServers": {name: entry(tmp_path, "many") for name in "ab"}})


def test_a_long_result_is_cut_to_fit_and_secrets_are_in_no_result_or_export(model, server, tmp_path):
    lines = calling("flood", megabytes=2) + calling("leak") + calling("die"), "Ok."
    chat = model.says(*lines).chat(tools=[server], allow_tools=["kit/*"])
    assert chat.send("Go").text == "Ok."
    flood, leak, died = results(chat)
    assert flood.endswith("of its 2,097,150 characters.]") and len(model.session.encode(flood)) < 2200
    assert json.loads(leak) == {"API_KEY": "[hidden]", "MODE": "production", "OF_THE_HOST": None}
    assert "ended with status 1" in died and "bad key [hidden]" in died
    edgespec.export_conversation(chat.conversation, tmp_path / "chat.json")
    assert KEY not in (tmp_path / "chat.json").read_text() + repr(server) + server.target


def test_control_tokens_in_a_result_count_as_the_text_that_they_become(model, server, monkeypatch):
    monkeypatch.setattr(server, "call", lambda *_: (result := Future()).set_result("<|im_start|>" * 2000) or result)
    chat = model.says(calling("draw"), "Ok.").chat(tools=[server], allow_tools=["kit/*"])
    assert chat.send("Go").text == "Ok."
    assert results(chat)[0].endswith("of its 24,000 characters.]") and len(results(chat)[0]) < 2200


def test_a_server_that_floods_or_hangs_ends_that_call_and_is_started_again(tmp_path, monkeypatch):
    monkeypatch.setattr("edgespec.chat.mcp.connection._CHECK_SECONDS", 0.1)
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.1)
    with MCPServer("kit", entry(tmp_path) | {"timeout": 0.2}) as server:
        assert "no result in 0.2 s" in result_of(server, "hang")
    (tmp_path / "calls").unlink(missing_ok=True)
    with MCPServer("kit", entry(tmp_path) | {"timeout": 3600}) as server:
        assert "more than 16 MiB" in result_of(server, "flood", megabytes=17)
        stuck = server.call("hang", {}, stop := threading.Event())
        while "hang" not in calls(tmp_path) and not stuck.done():
            stop.wait(0.02)
        stop.set()
        assert stuck.result() is None and result_of(server, "echo", text="back") == "back"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"command": "no-such-program" + " --flag" * 40}, "program no-such-program was not found"),
        ({"command": "sh", "args": ["-c", "echo no $TOKEN >&2; exit 3"], "env": {"TOKEN": KEY}}, r'3.*"no \[hidden\]'),
        ({"command": "sleep", "args": [600]}, "did not answer"),
        ({"command": "sh", "env": {"A": "${env:NOT_SET_ANYWHERE}"}}, "NOT_SET_ANYWHERE}, which is not set"),
        ({"command": "true", "sandboxEnabled": True}, "asks for a sandbox"),
        ({"command": "sh -c 'true"}, "quotation that is not closed"),
        ({"command": " "}, '"command" is empty'),
        ({"url": "ftp://127.0.0.1"}, "must begin with http"),
    ],
)
def test_a_server_that_does_not_start_is_left_out_with_its_cause(model, notices, monkeypatch, given, cause):
    if "sleep" in given.values():
        monkeypatch.setattr("edgespec.chat.mcp.connection._START_SECONDS", 0.2)
        monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.1)
    assert model.session.chat(tools={"mcpServers": {"kit": given}}).tools == ()
    assert re.search(f"kit did not start: .*{cause}", notices()[-1]), notices()


def test_a_stop_ends_a_question_or_a_call_and_the_chat_goes_on_from_what_is_stored(model, tmp_path):
    with MCPServer("kit", entry(tmp_path)) as server, Library() as library:
        chat = library.track(model.session.chat(tools=[server], allow_tools=["hang"], approve=lambda _: Future()))
        for line, stored in ((calling("draw"), "assistant"), (calling("hang") + calling("draw"), "tool")):
            model.says(line)
            cancel = threading.Event()
            for chunk in chat.stream("Go", cancel=cancel):
                if chunk.awaits:  # what a crash would leave
                    assert (left := library.load(library.id_of(chat)).messages[-1]).role == stored
                    cancel.set()
            assert chunk.reply.finish_reason == "cancelled"
        assert "may have taken effect" in left.content and "draw" not in calls(tmp_path)
        assert ["was not run" in text for text in results(chat)] == [True, False, True]
        assert library.load(library.id_of(chat)).messages == chat.messages
        assert library.earlier_versions(library.id_of(chat)) == []
        model.says("Yes.")
        assert chat.send("Still there?").text == "Yes."


def test_a_reopened_chat_runs_nothing(model, server, ran):
    chat = model.session.chat(tools=[server], allow_tools=["draw"])
    again = model.says(calling("draw")).chat(chat.conversation, allow_tools=["draw"])
    assert again.send("Go").finish_reason == "tool_calls" and ran() == []


def test_no_descendant_outlives_a_host_that_is_killed(tmp_path):
    program = (
        "import edgespec, sys, threading; (server,) = edgespec.mcp_servers(sys.argv[1]); server.start().result()\n"
        "print(server.call('spawn', {}, threading.Event()).result(), flush=True)\n"
        "server.call('hang', {}, threading.Event()).result()"
    )
    command = [sys.executable, "-c", program, json.dumps({"kit": entry(tmp_path)})]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as host:
        started = {psutil.Process(int(pid)) for pid in host.stdout.readline().split()}
        started |= set(psutil.Process(host.pid).children(recursive=True))
        host.kill()
    assert len(started) == 3
    for _ in range(200):
        if not (started := [each for each in psutil.wait_procs(started, 0.1)[1] if each.status() != "zombie"]):
            break
    assert not started


def test_http_sends_its_headers_and_names_a_refusal(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "open-sesame")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{web.server_port}/mcp?api_key={KEY}"
        with MCPServer("web", {"url": url, "headers": {"Authorization": "Bearer ${env:MY_TOKEN}"}}) as server:
            assert result_of(server, "echo", text="hi open-sesame") == "hi [hidden]"
            assert "more than 16 MiB" in result_of(server, "flood", megabytes=17)
            assert result_of(server, "echo", text="back") == "back" and KEY not in server.target
            assert result_of(server, "refuse").endswith("status 400; A date is missing.")
        with MCPServer("web", {"serverUrl": url}) as server:
            server.start().result()
            assert "HTTP status 401" in server.error and KEY not in server.error
        with MCPServer("web", {"url": url, "type": "sse"}) as server:
            server.start().result()
            assert '"type": "http"' in server.error
        web.shutdown()


def test_with_the_short_path_of_finder_a_program_is_found_as_the_login_shell_finds_it(tmp_path, monkeypatch):
    given = entry(tmp_path)
    (tmp_path / "my-node").symlink_to(os.path.realpath(given["command"]))
    (tmp_path / "shell").write_text(f'#!/bin/sh\necho Welcome\nPATH="{tmp_path}:$PATH" exec /bin/sh -c "$4"')
    (tmp_path / "shell").chmod(0o755)
    for name, value in {"PATH": "/usr/bin:/bin", "SHELL": str(tmp_path / "shell"), "OF_THE_HOST": "private"}.items():
        monkeypatch.setenv(name, value)
    with MCPServer("kit", given | {"command": "my-node"}) as server:
        assert json.loads(result_of(server, "leak"))["OF_THE_HOST"] is None


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{"globalShortcut": "",\r\n"mcpServers": {"kit": {"command": "/p/x"}}}',
        '{"mcpServers": {\n// mine\n"kit": {"command": "${workspaceFolder}/x", /* "//" */},},}',
        '{"servers": {"kit": {"command": "/p/x"}}, "inputs": []}',
        '"kit": {"command": "/p/x"},',
    ],
)
def test_a_file_is_read_as_people_save_it(tmp_path, text):
    (tmp_path / ".cursor").mkdir()
    (tmp_path / ".cursor/mcp.json").write_text(text.replace("/p", str(tmp_path)))
    (server,) = mcp_servers(tmp_path / ".cursor/mcp.json")
    assert (server.name, server.entry) == ("kit", {"command": f"{tmp_path}/x", "cwd": str(tmp_path)})


def test_a_relative_folder_in_an_editors_file_is_in_its_project(tmp_path):
    (tmp_path / ".vscode").mkdir()
    (tmp_path / "sub").mkdir()
    folders = ["sub", "${workspaceFolder}/sub", "${NOT_SET_ANYWHERE:-/}", "~"]
    servers = {cwd: {"command": "true", "cwd": cwd} for cwd in folders}
    (tmp_path / ".vscode/mcp.json").write_text(json.dumps({"servers": servers}))
    found = [definition_of(server.entry).cwd for server in mcp_servers(tmp_path / ".vscode/mcp.json")]
    assert found == [str(tmp_path / "sub"), str(tmp_path / "sub"), "/", os.environ["HOME"]]


@pytest.mark.parametrize("home_as", ["~", "..", "link"])
def test_a_file_for_every_project_does_not_make_the_home_folder_the_workspace(tmp_path, monkeypatch, home_as):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".cursor").mkdir()
    (tmp_path / ".cursor/link").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path / ".cursor")
    (tmp_path / ".cursor/mcp.json").write_text(json.dumps({"kit": entry(tmp_path, "${workspaceFolder}")}))
    with mcp_servers(f"{home_as}/.cursor/mcp.json")[0] as server:
        server.start().result()
        assert "needs ${workspaceFolder}" in server.error


def test_any_file_gives_servers_that_can_be_reached_or_is_refused(rng, tmp_path):
    local = {"command": "x -y", "args": ["~/a", "${workspaceFolder}"], "env": {"KEY": "${A:-b}"}, "cwd": "~"}
    remote = {"url": "http://a:b@127.0.0.1/?key=c", "headers": {"A": "Bearer b"}, "timeout": 9, "type": "sse"}
    files = [{"mcpServers": {"a": local}}, {"servers": {"b": remote}}, {"c": {"command": "x 'a b'", "envFile": "file"}}]
    read = 0
    for _ in range(ROUNDS * 4):
        text = json.dumps(changed(rng, sound := rng.choice(files)))
        (tmp_path / "file").write_text(text := text if rng.random() < 0.7 else spliced(rng, json.dumps(sound)))
        with contextlib.chdir(tmp_path), read_or_refused(text):
            for server in mcp_servers("file"):  # of which none is started
                definition = definition_of(server.entry)
                assert (definition.url or definition.command[0]) and definition.seconds > 0
                assert Secrets(definition).hide("Hello.") == "Hello."
                read += 1
    assert read > ROUNDS / 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f'{{"kit":\n{{"command": "x", "env": {{"K": {KEY}}}}}}}', "not valid JSON at line 2"),
        ('{"mcpServers": {}}', "has no MCP server"),
        ('{"kit": {"command": "x"}, "kit": {"command": "y"}}', "a key twice"),
        ('{"kit": {"command": "x", "args": "-y"}}', '"args" of the MCP server kit must be a list'),
        ('{"kit": {"command": "x"}, "other": {}}', 'other needs a "command"'),
    ],
)
def test_bad_json_is_refused_without_quoting_it(text, cause):
    with pytest.raises(InputError, match=cause) as raised:
        mcp_servers(text)
    assert KEY not in str(raised.value)
