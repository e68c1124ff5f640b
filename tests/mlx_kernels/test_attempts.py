"""What the guard makes of other processes: those that check at the same time, and those that end in mid-check."""

import signal
import subprocess
import sys
import threading

import pytest

from edgespec.mlx_kernels import attempts, guard

CHECKING = """
import signal, sys, threading, time
from edgespec.mlx_kernels import guard

def check(kernel, fused):
    print("checking", flush=True)
    started.set()
    sys.stdin.readline()
    return guard.Check(kernel)

for number in (signal.SIGHUP, signal.SIGTERM):
    signal.signal(number, signal.SIG_DFL)
guard.check, started = check, threading.Event()
if sys.argv[1] == "main":
    guard.trusted("sample")
else:
    guard.check = check if sys.argv[1] == "worker" else lambda *_: print("checking") or started.set() or time.sleep(60)
    worker = threading.Thread(target=guard.trusted, args=["sample"], daemon=True)
    worker.start()
    worker.join() if sys.argv[1] == "worker" else started.wait()
"""
HANDLING = """
import signal
from edgespec.mlx_kernels import guard

def check(kernel, fused):
    if kernel == "greedy":
        signal.signal(signal.SIGTERM, lambda *_: print("handled"))
    return guard.Check(kernel)

guard.check = check
for kernel in guard.KERNELS:
    guard.check_metal(kernel)
signal.raise_signal(signal.SIGTERM)
"""


@pytest.fixture
def checks(home, monkeypatch):
    """The kernels that this process has checked. Each passes."""
    checked = []
    (home / "cache" / "kernels.json").unlink(missing_ok=True)
    monkeypatch.setattr(guard, "check", lambda kernel, fused: checked.append(kernel) or guard.Check(kernel))
    guard.trusted.cache_clear()
    yield checked
    guard.trusted.cache_clear()


def checking(thread="main"):
    """Another process, in the middle of a check that passes once its input is closed."""
    process = subprocess.Popen([sys.executable, "-c", CHECKING, thread], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"checking\n"
    return process


def test_a_second_start_waits_for_the_first_ones_check_and_takes_its_result(checks, notices, monkeypatch):
    waiting, alone = threading.Event(), guard.alone
    monkeypatch.setattr(guard, "alone", lambda: waiting.set() or alone())
    second = threading.Thread(target=guard.trusted, args=["sample"])
    with checking():
        second.start()
        assert waiting.wait(60)
        second.join(0.1)
        assert second.is_alive()
    second.join(60)
    assert guard.trusted("sample") and not checks and not notices()


@pytest.mark.parametrize("thread", ["main", "worker"])
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_a_check_that_was_asked_to_end_is_run_again(checks, notices, thread, number):
    with checking(thread) as process:
        process.send_signal(number)
        assert process.wait(60) == -number
    assert guard.trusted("sample") and checks == ["sample"] and not notices()


def test_a_check_that_its_program_did_not_wait_for_is_run_again(checks, notices):
    with checking("abandoned") as process:
        assert process.wait(60) == 0
    assert guard.trusted("sample") and checks == ["sample"] and not notices()


@pytest.mark.parametrize(("number", "stall_seconds"), [(signal.SIGKILL, 60), (signal.SIGHUP, -1)])
def test_a_check_that_was_killed_or_had_stalled_is_not(checks, notices, monkeypatch, number, stall_seconds):
    monkeypatch.setattr(attempts, "STALL_SECONDS", stall_seconds)
    with checking() as process:
        process.send_signal(number)
        assert process.wait(60) == -number
    assert not guard.trusted("sample") and not checks and "crashed or hung" in notices()[0]


def test_the_hosts_own_handler_runs_during_a_check_and_after_it(checks, monkeypatch):
    heard = []
    monkeypatch.setattr(guard, "check", lambda kernel, fused: signal.raise_signal(signal.SIGHUP) or guard.Check(kernel))
    earlier = signal.signal(signal.SIGHUP, lambda number, frame: heard.append(number))
    try:
        assert guard.trusted("sample")
        signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert heard == [signal.SIGHUP] * 2


def test_a_handler_that_the_host_sets_during_one_check_outlasts_the_next():
    done = subprocess.run([sys.executable, "-c", HANDLING], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "handled\n")
