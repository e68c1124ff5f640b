"""A server that nobody watches, as `launch` and `service` run it: its log, its disk cache, and asking after it."""

import io
import json
import os
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from edgespec.errors import EdgespecError, InputError
from edgespec.server.guards import KEY_VARIABLE
from edgespec.storage import data_folder

DISK_CACHE_GB = 10.0
LOG_BYTES = 1_000_000  # in a log, and as many again in the one before it
_HEALTH_SECONDS = 5.0


def disk_cache_notice(gigabytes: float) -> str:
    """Prompts are written to disk without having been asked for, so the user is told."""
    if not gigabytes:
        return "No prompt is cached on disk."
    return f"Prompts are cached on disk, up to {gigabytes:g} GB. --disk-cache-gb 0 turns that off."


def log_path(name: str) -> Path:
    return data_folder() / "logs" / f"{name}.log"


class Log(io.TextIOBase):
    """Takes over standard output and error, native code's too, until it is closed. A full log becomes NAME.log.1."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._streams, self._descriptors = (sys.stdout, sys.stderr), (os.dup(1), os.dup(2))
        self._open()
        sys.stdout = sys.stderr = self

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")[:LOG_BYTES]
        with suppress(OSError):  # a full disk must not stop the server
            if os.fstat(2).st_size + len(data) > LOG_BYTES:
                with suppress(FileNotFoundError):
                    self._path.replace(f"{self._path}.1")
                self._open()
            os.write(2, data)
        return len(text)

    def close(self) -> None:
        if not self.closed:
            sys.stdout, sys.stderr = self._streams
            for number, descriptor in enumerate(self._descriptors, 1):
                os.dup2(descriptor, number)
                os.close(descriptor)
        super().close()

    def _open(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        for number in (1, 2):
            os.dup2(descriptor, number)
        os.close(descriptor)


def is_serving(url: str) -> bool:
    """Whether edgespec answers there. No key is sent, since the port may be another program's."""
    with suppress(EdgespecError):
        return ask(url, "/health", seconds=_HEALTH_SECONDS).get("server") == "edgespec"
    return False


def ask(url: str, route: str, body: object = None, *, key: str | None = None, seconds: float | None = None) -> Any:
    """The JSON object that a server on this machine answers with. No proxy is used, and no redirect followed."""
    from http.client import HTTPConnection, HTTPException

    headers = {"authorization": f"Bearer {key}"} if key else {}
    try:
        with closing(HTTPConnection(url.removeprefix("http://"), timeout=seconds)) as connection:
            connection.request("POST" if body else "GET", route, json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            answer = dict(json.load(response))
    except (OSError, HTTPException, ValueError, TypeError) as error:
        raise EdgespecError(f"The server at {url} gave no answer: {error}") from None
    if response.status == 401:
        raise InputError(f"The server at {url} needs its key. Set {KEY_VARIABLE} to it.")
    if response.status != 200:
        raise InputError(f"The server at {url} refused {route}: {answer.get('error')}")
    return answer
