"""An agent's process, which has the terminal while it runs."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edgespec.cli.launch.agents import Agent, Endpoint
from edgespec.cli.signals import handling
from edgespec.server.listening import HOST

_FROM_KEYS = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP)  # which the terminal sends to the agent too
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP)


class AgentProcess:
    """`should_exit` is set by SIGTERM, and by Ctrl-C once the agent has ended."""

    def __init__(self) -> None:
        self.should_exit = threading.Event()
        self._process: subprocess.Popen | None = None
        self._early: list[int] = []  # signals that came while it was starting
        self._waiting = threading.Lock()

    def start(self, command: list[str], environment: dict[str, str]) -> None:
        self._process = subprocess.Popen(command, env=environment)
        for number in self._early:
            self.handle(number)

    def handle(self, number: int, frame: object = None) -> None:
        has_ended = self._process is not None and self._process.returncode is not None
        if number == signal.SIGTERM or (number == signal.SIGINT and has_ended):
            self.should_exit.set()
        if number in _PASSED_ON and not has_ended:
            if self._process:
                with suppress(ProcessLookupError):  # not by `send_signal`, which could take the status from `wait`
                    os.kill(self._process.pid, number)
            else:
                self._early.append(number)

    def wait(self) -> int:
        """The exit status, as a shell gives it. Any thread may wait.

        The shell watches only this process, and at Ctrl-Z Claude Code suspends only itself. So this one follows it.
        """
        assert self._process
        with self._waiting, suppress(ChildProcessError):  # if SIGCHLD is ignored
            while self._process.returncode is None:
                status = os.waitpid(self._process.pid, os.WUNTRACED)[1]
                if not os.WIFSTOPPED(status):
                    self._process.returncode = os.waitstatus_to_exitcode(status)
                elif os.WSTOPSIG(status) in (signal.SIGSTOP, signal.SIGTSTP):
                    os.kill(os.getpid(), signal.SIGSTOP)
        code = self._process.wait()
        return code if code >= 0 else 128 - code


@contextmanager
def running(agent: Agent, program: str, endpoint: Endpoint, arguments: list[str]) -> Iterator[AgentProcess]:
    """Start the agent. The block ends only when the agent has, and until then no signal ends this process."""
    with tempfile.TemporaryDirectory(prefix="edgespec-") as folder:
        arguments, variables = agent.invocation(endpoint, arguments, Path(folder))
        process = AgentProcess()
        with handling((*_FROM_KEYS, *_PASSED_ON), process.handle):  # the agent would inherit SIG_IGN
            process.start([program, *arguments], os.environ | _past_proxies() | variables)
            try:
                yield process
            except BaseException:
                process.handle(signal.SIGTERM)
                raise
            finally:
                process.wait()


def _past_proxies() -> dict[str, str]:
    """Some clients would send a request for loopback, with its prompt, to the user's proxy."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return {} if hosts == "*" else dict.fromkeys(("no_proxy", "NO_PROXY"), f"{hosts},{HOST}" if hosts else HOST)
