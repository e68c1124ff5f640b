"""Connections that ask for nothing do not keep the server's open files."""

import errno
import socket

import pytest

from edgespec.server import connections
from tests.server.rig import CHAT, asking, until


def connected(rig):
    return socket.create_connection(("127.0.0.1", rig.port), timeout=30)


@pytest.mark.parametrize("sent", [b"", b"GET /health HT", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"])
def test_a_connection_is_dropped_if_its_headers_never_come(rig, monkeypatch, sent):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.3)
    with connected(rig) as client:
        client.sendall(sent)
        if sent.endswith(b"\r\n\r\n"):
            answer = b""
            while not answer.endswith(b"}"):
                answer += client.recv(1000)
            client.sendall(b"GET /hea")
        assert client.recv(1000) == b""


def test_a_request_that_takes_long_keeps_its_connection(rig, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.3)
    rig.puppet.going.clear()
    working = rig.send(CHAT, asking(CHAT))
    with connected(rig) as later:
        assert later.recv(1) == b""
    rig.puppet.going.set()
    assert working.getresponse().status == 200


def test_running_out_of_files_is_said_once_and_idle_connections_make_room(new_rig, monkeypatch, caplog):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 60)
    monkeypatch.setattr(connections, "CROWDED_SECONDS", 0.3)
    held, refusals, accept = [], [], socket.socket.accept

    def accept_within_three_files(listener):
        if sum(each.fileno() >= 0 for each in held) >= 3:
            refusals.append(listener)
            raise OSError(errno.EMFILE, "Too many open files")
        held.append((accepted := accept(listener))[0])
        return accepted

    monkeypatch.setattr(socket.socket, "accept", accept_within_three_files)
    rig = new_rig()
    with connected(rig) as first, connected(rig), connected(rig):
        until(lambda: refusals)
        assert rig.call("/health").status == 200
        assert first.recv(1) == b""
    assert 1 <= len(refusals) < 100
    assert ["out of open files" in line for line in rig.lines] == [True]
    assert not [record for record in caplog.records if record.name == "asyncio"]
