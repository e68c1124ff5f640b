"""`edgespec service`, in a home of its own, with a PATH that holds only a stand-in for launchctl or systemctl."""

import json
import os
import plistlib
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from edgespec import default_model, set_default_model
from edgespec.cli import background
from tests.cli.conftest import assert_refused, free_port, stand_in
from tests.server.rig import until

ODD = """a b %h $HOME ${HOME} "c" 'd' \\n é;"""
MANAGER = """
cd "${0%/*}"
echo "$*" >> calls
if [ -e broken ]; then echo "Failed to connect to bus" >&2; exit 1; fi
if [ -e refuses ]; then
  case "$*" in *restart* | bootstrap*) /bin/rm refuses; echo gone > state; echo "125: Domain" >&2; exit 125 ;; esac
fi
read state < state
case "$*" in
  *restart* | bootstrap*) echo running > state ;;
  *disable* | bootout*) echo gone > state ;;
  *is-active* | print*) [ $state = running ] && echo "state = running" ;;
esac
"""


def read_plist(path):
    unit = plistlib.loads(path.read_bytes())
    assert unit["RunAtLoad"]
    return unit["ProgramArguments"], unit["EnvironmentVariables"]


def read_systemd(path):
    """As systemd.service(5) says: a lone % or $ would be replaced, so none may be left."""
    lines = [line.split("=", 1) for line in path.read_text().splitlines() if "=" in line]
    assert ["WantedBy", "default.target"] in lines
    started, variables = dict(lines)["ExecStart"], " ".join(value for name, value in lines if name == "Environment")
    assert "%" not in (started + variables).replace("%%", "")
    assert "$" not in started.replace("$$", "")
    command = shlex.split(started.replace("%%", "%").replace("$$", "$"))
    return command, dict(pair.split("=", 1) for pair in shlex.split(variables.replace("%%", "%")))


@pytest.fixture(params=["launchctl", "systemctl"])
def manager(request, tmp_path, monkeypatch):
    programs, user = tmp_path / "bin", tmp_path / f"user {ODD}"
    stand_in(programs / request.param, MANAGER)
    (programs / "state").write_text("gone\n")
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.setenv("HOME", str(user))
    for name in ("XDG_CONFIG_HOME", "EDGESPEC_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    is_mac = request.param == "launchctl"
    unit = user / ("Library/LaunchAgents/edgespec.server.plist" if is_mac else ".config/systemd/user/edgespec.service")
    return SimpleNamespace(
        folder=programs,
        unit=unit,
        read=lambda: (read_plist if is_mac else read_systemd)(unit),
        calls=lambda: (programs / "calls").read_text().splitlines(),
        starts=f"bootstrap gui/{os.getuid()} {user}" if is_mac else "--user enable edgespec.service",
        stops=f"bootout gui/{os.getuid()}/edgespec.server" if is_mac else "--user disable --now edgespec.service",
    )


def test_the_unit_serves_from_another_folder_with_a_key_that_only_the_user_can_read(
    edgespec, manager, model, tmp_path, home
):
    shutil.copytree(model, tmp_path / ODD)
    (tmp_path / "schema.json").write_text('{"const": "%$"}')
    port, key = free_port(), """k%h$HOME"'\\"""
    options = ["-m", ODD, "--schema", "schema.json", "--port", port, "--api-key", key, "--no-exact"]
    installed = edgespec("service", "install", *options)
    assert installed.status == 0, installed.err
    assert "cached on disk, up to 10 GB" in installed.err
    assert any(call.startswith(manager.starts.partition("\\")[0]) for call in manager.calls())
    command, environment = manager.read()
    assert {f"--model={tmp_path / ODD}", "--disk-cache-gb=10.0", "--no-exact"} <= set(command)
    assert key not in " ".join(command) + installed.err
    assert manager.unit.stat().st_mode & 0o777 == 0o600
    assert "starting" in edgespec("service", "status").out

    url = f"http://127.0.0.1:{port}"
    set_default_model("us/last-used")
    with subprocess.Popen(
        command, env=environment, cwd="/", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as server:
        try:
            until(lambda: server.poll() is not None or background.is_serving(url))
            status = edgespec("service", "status")
            assert (status.status, status.out.split()[:4]) == (0, ["State", "serving", "Address", url])
            answer = background.ask(url, "/v1/completions", {"prompt": "Hi"}, key=key)
            assert json.loads(answer["choices"][0]["text"]) == "%$"
            assert edgespec("service", "install", *options).status == 0  # although the port is held
        finally:
            server.terminate()
        assert (server.stdout.read(), server.wait()) == (b"", 0)
    assert "/v1/completions ok" in (home / "logs" / "service.log").read_text()
    assert default_model() == "us/last-used"


def test_an_install_that_cannot_start_brings_back_the_earlier_service(edgespec, manager, model):
    assert edgespec("service", "install", "-m", model, "--port", free_port()).status == 0
    earlier = manager.unit.read_bytes()
    (manager.folder / "refuses").touch()
    result = edgespec("service", "install", "-m", model, "--port", free_port())
    assert_refused(result, "125: Domain", 1)
    assert ("desktop" in result.err) == (manager.unit.suffix == ".plist")
    assert (manager.unit.read_bytes(), (manager.folder / "state").read_text()) == (earlier, "running\n")


def test_a_model_that_was_removed_is_not_downloaded_again_at_login(start, hub, model, home):
    hub.publish("us/removed", model)
    process = start("service", "run", "--model=us/removed", "--port", free_port())
    log = home / "logs" / "service.log"
    until(lambda: process.poll() is not None or (log.exists() and "Downloading" in log.read_text()))
    assert "edgespec models pull us/removed" in log.read_text()


def test_uninstall_stops_it_and_status_says_why_it_is_stopped(edgespec, manager, model, home):
    assert (edgespec("service", "uninstall").status, edgespec("service", "status").status) == (0, 1)
    installed = edgespec("service", "install", "-m", model, "--port", free_port(), "--disk-cache-gb", 0)
    assert "No prompt is cached" in installed.err
    (manager.folder / "state").write_text("failed\n")
    (home / "logs").mkdir()
    (home / "logs" / "service.log").write_text("old\n" * 9 + "the cause\n")
    status = edgespec("service", "status")
    assert (status.status, status.out.split()[1], status.out.splitlines()[-1]) == (1, "stopped", "the cause")
    manager.unit.write_text("edited by hand")
    assert_refused(edgespec("service", "status"), "cannot be read", 1)
    (manager.folder / "calls").unlink()
    assert edgespec("service", "uninstall").status == 0
    assert manager.calls()[0] == manager.stops
    assert not manager.unit.exists()


def test_what_would_fail_at_login_is_refused_and_nothing_is_installed(edgespec, manager, model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, cause in [
            (["--port", taken.getsockname()[1]], "already in use"),
            (["--port", 0], "--port"),
            (["--idle-unload", -1], "--idle-unload"),
            (["--adapter", "absent"], "absent"),
            (["--nope"], "--nope"),
            (["--temp", -1], "temperature"),
            (["--host", "0.0.0.0"], "API key"),
            (["-m", "./absent"], "absent"),
            (["--disk-cache-gb", -1], "disk"),
        ]:
            assert_refused(edgespec("service", "install", "-m", model, "--port", free_port(), *options), cause)
    assert_refused(edgespec("service", "status", "--port", 1), "alone")
    (manager.folder / "broken").touch()
    assert_refused(edgespec("service", "install", "-m", model, "--port", free_port()), "Failed to connect to bus", 1)
    assert not manager.unit.exists()


def test_a_machine_with_neither_manager_is_told_so(edgespec, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_refused(edgespec("service", "status"), "launchd or systemd", 1)


def test_the_log_stays_bounded_while_it_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(background, "LOG_BYTES", 100)
    log = tmp_path / "logs" / "service.log"
    with closing(background.Log(log)):
        for number in range(200):
            sys.stderr.write(f"line {number}\n")
            assert max(file.stat().st_size for file in log.parent.iterdir()) <= 100
        os.write(2, b"native\n")
    assert sorted(file.name for file in log.parent.iterdir()) == ["service.log", "service.log.1"]
    assert log.read_text().endswith("line 199\nnative\n")
