"""A program that stands between edgespec and one server: `python guard.py PARENT COMMAND...`.

The mcp package ends a server only while its client lives, and reads lines of any length. This program ends the server
and all that it started as soon as PARENT is gone, passes on only messages, and bounds those. The end of everything else
that the server wrote goes to standard error when it has ended. It imports nothing of edgespec, so as to start quickly.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from typing import IO

MESSAGE_BYTES = 16 * 2**20
_TAIL_BYTES = 8192
_MARK = "EDGESPEC_MCP_GUARD"  # a variable, by which a process is known after it has left the group and its parent
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 1.0


class Guard:
    def __init__(self, command: list[str]) -> None:
        self._mark = os.urandom(8).hex()
        self._tail = b""
        self._cause = ""  # why the server has to end
        signal.signal(signal.SIGTERM, self._on_terminate)
        env = os.environ | {_MARK: self._mark}
        self._server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=env)
        self._readers = [
            threading.Thread(target=self._relay, args=(self._server.stdout,), daemon=True),
            threading.Thread(target=self._keep_tail, args=(self._server.stderr,), daemon=True),
        ]

    def run(self, parent: int) -> None:
        try:
            for reader in self._readers:
                reader.start()
            while os.getppid() == parent and not self._cause and self._server.poll() is None:
                time.sleep(_POLL_SECONDS)
            status = self._server.poll()
            ending = self._cause or f"it ended with status {status}"
            self._end_descendants()
            for reader in self._readers:
                reader.join(_POLL_SECONDS * 2)
            os.write(2, ending.encode() + b"\n" + self._tail)
        finally:
            os.killpg(0, signal.SIGKILL)  # the mcp package has made this process the leader of a new group

    def _on_terminate(self, number: int, frame: object) -> None:
        self._cause = self._cause or "it was terminated"

    def _relay(self, output: IO[bytes]) -> None:
        with contextlib.suppress(OSError):
            while line := output.readline(MESSAGE_BYTES):
                if len(line) == MESSAGE_BYTES:
                    self._cause = f"it sent more than {MESSAGE_BYTES >> 20} MiB at once"
                    return
                if b'"jsonrpc"' in line and b"{" in line:
                    sys.stdout.buffer.write(line[line.index(b"{") :])  # after any noise that lacked a line end
                    sys.stdout.buffer.flush()
                else:
                    self._tail = (self._tail + line)[-_TAIL_BYTES:]

    def _keep_tail(self, errors: IO[bytes]) -> None:
        while data := os.read(errors.fileno(), 2**16):
            self._tail = (self._tail + data)[-_TAIL_BYTES:]

    def _end_descendants(self) -> None:
        import psutil

        found = set(psutil.Process().children(recursive=True))
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.create_time() >= psutil.Process().create_time() and self._is_marked(process.environ()):
                    found.add(process)
        for number in (signal.SIGTERM, signal.SIGKILL):
            for process in found:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
            found = set(psutil.wait_procs(found, _GRACE_SECONDS if number == signal.SIGTERM else 0)[1])

    def _is_marked(self, environment: dict[str, str]) -> bool:
        return environment.get(_MARK) == self._mark


if __name__ == "__main__":
    try:
        guard = Guard(sys.argv[2:])
    except OSError as error:
        sys.exit(f"{sys.argv[2]} cannot be run: {error.strerror}")
    guard.run(int(sys.argv[1]))
