"""A request to a server that this process started."""

import http.client
import json
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

import edgespec


def post(server: edgespec.Server, body: dict[str, Any] | bytes) -> tuple[int, str]:
    """The status and the text that Chat Completions answers with."""
    with closing(http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=120)) as connection:
        connection.request("POST", "/v1/chat/completions", body if isinstance(body, bytes) else json.dumps(body))
        response = connection.getresponse()
        return response.status, response.read().decode()
