"""`--distributed`, on loopback: rank 0 runs the command, the others follow, and none outlives a lost rank."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest

from edgespec import Library
from edgespec.models.tokenizer import Tokenizer
from tests import ranks
from tests.cli.conftest import COMMAND, ENDLESS, assert_refused

LETTER = ("--logit-bias", "97=100")  # so that every token is an "a"
STOPPED = "has stopped, or its connection broke."


@pytest.fixture
def launched(tiny, tmp_path):
    folder = tiny(num_hidden_layers=3, max_position_embeddings=50_000)
    Tokenizer(folder)  # or each rank would import Transformers to convert it

    def launch(*arguments, count=2, deadline=60):
        command = [*COMMAND, *map(str, arguments), "--distributed", "-m", str(folder), "--draft", "none", *LETTER]
        environment = ranks.ONE_THREAD | {"EDGESPEC_RANK_DEADLINE": str(deadline)}
        return ranks.started([command] * count, [environment] * count, stdin=subprocess.PIPE, cwd=tmp_path)

    return launch


def line_with(words, stream):
    return next(line for line in stream if words in line)


def end_of(process):
    """Its status and the rest of what it printed. Its standard input stays open, as under mlx.launch."""
    return process.wait(ranks.SECONDS), process.stdout.read(), process.stderr.read()


@contextmanager
def mlx_launch(*arguments):
    launcher = [sys.executable, Path(sys.executable).with_name("mlx.launch"), "-n", 2, "--backend", "ring"]
    command = [*launcher, "--starting-port", ranks.free_run(2), "--", *COMMAND, *arguments]
    options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | {"env": os.environ | ranks.ONE_THREAD}
    with subprocess.Popen(list(map(str, command)), text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def test_a_chat_resumes_under_mlx_launch_with_the_model_that_only_rank_0_knows(edgespec, answer, tiny):
    answer("Hello", "--kv-bits", 8, "--save", "first.edgespec")
    alone = answer("Go on", "--kv-bits", 8, "--resume", "first.edgespec", *LETTER)
    edgespec("generate", "-m", tiny(seed=1), "--max-tokens", 1, "Another model is now the default")
    with mlx_launch("chat", "--distributed", "--resume", "first.edgespec", *LETTER) as launcher:
        print(f"/model {tiny(seed=1)}\nGo on\n/save split.edgespec\n/quit", file=launcher.stdin, flush=True)
        _, out, err = end_of(launcher)
    assert out == alone["text"] + "\n", err
    assert f"({alone['stats']['cached_tokens']} cached)" in err
    assert (err.count("The model is split"), err.count("can load no other model"), err.count("WARN")) == (1, 1, 0)
    assert answer("More", "--resume", "split.edgespec")["stats"]["cached_tokens"] > alone["stats"]["prompt_tokens"]
    with Library() as library:
        assert len(library.chats()) == 1


def test_a_refusal_on_rank_0_is_said_once_and_ends_the_others(launched):
    with launched("generate", "-") as (first, second):
        assert end_of(second) == (0, "", "")
        status, _, err = end_of(first)
    assert (status, "mlx.launch never closes" in err) == (2, True)


def test_ctrl_c_saves_the_caches_of_every_rank_and_leaves_no_process(launched, edgespec):
    with launched("generate", "Hello", "--save", "chat.edgespec") as (first, second):
        assert first.stdout.read(1) == "a"
        for process in (second, first):
            process.send_signal(signal.SIGINT)
        assert (end_of(first)[0], end_of(second)) == (130, (0, "", ""))
    resumed = edgespec("generate", "--resume", "chat.edgespec", "--max-tokens", 1, "--json", "Go on")
    assert json.loads(resumed.out)["stats"]["cached_tokens"] > 0


def test_a_server_that_loses_a_middle_rank_ends_each_request_with_its_text(launched):
    with launched("serve", "--port", 0, *ENDLESS, count=3) as (first, middle, last):
        address = line_with("Serving", first.stderr).split("http://")[1].split(",")[0]
        whole, streaming = (HTTPConnection(address, timeout=ranks.SECONDS) for _ in range(2))
        with closing(whole), closing(streaming):
            for client in (whole, streaming):
                body = {"prompt": "Hello", "max_tokens": 40_000, "stream": client is streaming}
                client.request("POST", "/v1/completions", json.dumps(body))
            stream = streaming.getresponse()
            for _ in range(20):
                line_with(b'"text":"a', stream)
            middle.kill()
            assert f"Rank 1 {STOPPED}".encode() in line_with(b'"error"', stream)
            failed = json.load(response := whole.getresponse())
        assert (response.status, set(failed["partial_texts"][0])) == (500, {"a"})
        assert f"Rank 1 {STOPPED}" in failed["error"]["message"]
        status, _, err = end_of(first)
        assert (status, f"edgespec: Rank 1 {STOPPED}" in err, end_of(last)[0]) == (1, True, 0)


def test_requests_in_prefill_and_in_mid_reply_end_when_a_rank_is_silent(launched, tmp_path):
    requests = [{"prompt": "a", "max_tokens": 2}, {"prompt": "b"}, {"prompt": "c" * 40_000}]
    (tmp_path / "requests.json").write_text(json.dumps(requests))
    with launched("generate", "--input", "requests.json", deadline=2) as (first, second):
        assert json.loads(first.stdout.readline())["text"] == "aa"
        second.send_signal(signal.SIGSTOP)
        status, out, _ = end_of(first)
    begun, unread = map(json.loads, out.splitlines())
    assert (status, set(begun["text"]), unread["text"]) == (1, {"a"}, "")
    assert begun["error"] == unread["error"] == "Rank 1 has been silent for 2 s. Launch the ranks again."


def test_an_idle_chat_names_a_dead_rank_even_if_it_is_terminated_first(launched):
    with launched("chat", "--max-tokens", 3) as (first, second):
        print("Hello", file=first.stdin, flush=True)
        line_with("/continue", first.stderr)
        second.kill()
        first.terminate()
        status, _, err = end_of(first)
    assert (status, f"edgespec: Rank 1 {STOPPED}" in err) == (1, True)
    with Library() as library:
        assert [message.content for message in library.load(library.latest().id).messages] == ["Hello", "aaa"]


def test_the_others_exit_when_rank_0_dies(launched):
    with launched("bench") as (first, second):
        line_with("The model is split", first.stderr)
        first.kill()
        status, out, err = end_of(second)
    assert (status, out, f"edgespec: Rank 0 {STOPPED}" in err) == (1, "", True)


@pytest.mark.parametrize("command", [("service", "run"), ("launch", "claude")])
def test_commands_that_cannot_start_ranks_refuse(edgespec, monkeypatch, command):
    monkeypatch.setattr("edgespec.cli.service.command.Log", lambda path: None)
    assert_refused(edgespec(*command, "--distributed"), "under mlx.launch")
