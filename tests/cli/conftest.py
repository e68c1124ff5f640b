import io
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import pytest

from edgespec.cli.main import run
from tests.tiny import END, make_model

ENDLESS = ("--logit-bias", f"{END}=-inf")
COMMAND = (sys.executable, "-m", "edgespec")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), max_position_embeddings=50_000)


@pytest.fixture
def edgespec(capsys, monkeypatch, tmp_path):
    """Runs a command line in this process, in an empty folder. `stdin` is text, bytes or an open file."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, stdin=""):
        with tempfile.TemporaryFile() as file:
            if isinstance(stdin, str | bytes):
                file.write(stdin.encode() if isinstance(stdin, str) else stdin)
                file.seek(0)
                stdin = io.TextIOWrapper(file)
            monkeypatch.setattr(sys, "stdin", stdin)
            status = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return call


@pytest.fixture
def answer(edgespec, model):
    """The JSON that `generate` prints for a short reply."""

    def call(*arguments, stdin=""):
        result = edgespec("generate", "-m", model, "--json", "--max-tokens", 8, *ENDLESS, *arguments, stdin=stdin)
        assert result.status == 0, result.err
        return json.loads(result.out)

    return call


@pytest.fixture
def start(tmp_path):
    """Starts a command line as a process of its own."""
    processes = []

    def call(*arguments, **streams):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        options = {"cwd": tmp_path, "env": os.environ | {"PYTHONUNBUFFERED": "", "TERM": "xterm"}}
        # A test run in a shell's background ignores Ctrl-C, and a child would inherit that.
        earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
        processes.append(subprocess.Popen([*COMMAND, *map(str, arguments)], **options, **streams))
        signal.signal(signal.SIGINT, earlier)
        return processes[-1]

    yield call
    for process in processes:
        with process:
            process.kill()


def assert_refused(result, cause, status=2):
    assert (result.status, result.out) == (status, "")
    assert cause in result.err
    assert len(result.err.splitlines()) <= 2


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as opened:
        return opened.getsockname()[1]


def stand_in(path, script):
    """A shell script in place of another maker's program."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}")
    path.chmod(0o755)
