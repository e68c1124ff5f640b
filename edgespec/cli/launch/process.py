"""An agent's process, which has the terminal while it runs."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgespec.cli.launch.agents import Agent, Endpoint
from edgespec.cli.signals import handling
from edgespec.server.listening import HOST

_FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)  # which the terminal sends to the agent too
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP)


@contextmanager
def running(agent: Agent, program: str, endpoint: Endpoint, arguments: list[str]) -> Iterator[subprocess.Popen]:
    """Start the agent. The block ends only when the agent has, and until then no signal ends this process."""
    with tempfile.TemporaryDirectory(prefix="edgespec-") as folder:
        arguments, variables = agent.invocation(endpoint, arguments, Path(folder))
        process: subprocess.Popen | None = None
        early: list[int] = []

        def pass_on(number: int, frame: object) -> None:
            if process:
                process.send_signal(number)
            else:
                early.append(number)

        # A handler that does nothing, since the agent would inherit SIG_IGN.
        with handling(_FROM_KEYS, lambda number, frame: None), handling(_PASSED_ON, pass_on):
            process = subprocess.Popen([program, *arguments], env=os.environ | _past_proxies() | variables)
            try:
                for number in early:
                    process.send_signal(number)
                yield process
            except BaseException:
                process.terminate()
                raise
            finally:
                process.wait()


def exit_status(process: subprocess.Popen) -> int:
    """As a shell gives it, for a process that a signal ended too."""
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _past_proxies() -> dict[str, str]:
    """Some clients would send a request for loopback, with its prompt, to the user's proxy."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return {} if hosts == "*" else dict.fromkeys(("no_proxy", "NO_PROXY"), f"{hosts},{HOST}" if hosts else HOST)
