"""Reads attachments in a process of its own. On a thread, a reader keeps Python's lock from the window for too long."""

import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from edgespec import Attachment, InputError


def read_attachments(paths: Sequence[Path]) -> Iterator[Attachment | InputError]:
    """What came of each, in order. The notices are said in this process."""
    command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    left = list(paths)
    while left:
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as child:
            assert child.stdin and child.stdout
            pickle.dump(left, child.stdin)
            child.stdin.flush()
            try:
                while left:
                    outcome = pickle.load(child.stdout)
                    if isinstance(outcome, str):
                        logging.getLogger("edgespec").warning("%s", outcome)
                    else:
                        left.pop(0)
                        yield outcome
            except (EOFError, pickle.UnpicklingError):
                yield InputError(f"Reading {left.pop(0)} failed, perhaps for lack of memory. Attach a part of it.")


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _send(record.getMessage())


def _send(outcome: Attachment | InputError | str) -> None:
    pickle.dump(outcome, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _serve() -> None:
    paths = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    logging.getLogger("edgespec").addHandler(_Notices())
    for path in paths:
        try:
            _send(Attachment.read(path))
        except InputError as error:
            _send(error)


if __name__ == "__main__":
    _serve()
