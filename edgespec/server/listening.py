"""The server's socket, and the limit on open files. It is light, so a command can use it before it loads a model."""

import contextlib
import errno
import os
import resource
import socket

from edgespec.errors import InputError

HOST, PORT = "127.0.0.1", 8080
_BACKLOG = 2048
_OPEN_FILES = 10_240  # the most that every macOS grants


def allow_more_open_files() -> None:
    """Raise the process's limit. A Mac starts it at 256, which connections or a model's shards can use up."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes any free one."""
    if not 0 <= port <= 65535:
        raise InputError(f"The port must be from 0 to 65535, not {port}.")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=_BACKLOG
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno in errno.errorcode else "Unknown name"
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, so no token is held back
    return listener


def url_of(listener: socket.socket) -> str:
    return url_at(*listener.getsockname()[:2])


def url_at(address: str, port: int) -> str:
    """Where a client on this machine finds a server that listens there."""
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
