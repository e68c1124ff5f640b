import http.client
import json
import re
import signal
import socket
from contextlib import closing

from tests.cli.conftest import ENDLESS, assert_refused


def test_it_says_where_it_listens_and_sigterm_ends_it_cleanly(start, model):
    process = start("serve", "-m", model, "--port", 0, "--api-key", "made-up", *ENDLESS)
    greeting = next(line for line in process.stderr if b"OPENAI_BASE_URL" in line).decode()
    port = int(re.search(r"http://127\.0\.0\.1:(\d+)/v1 ", greeting)[1])
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        body = json.dumps({"messages": [{"role": "user", "content": "Hello"}], "stream": True})
        connection.request("POST", "/v1/chat/completions", body, {"authorization": "Bearer made-up"})
        response = connection.getresponse()
        assert all(response.readline() for _ in range(10))
        process.send_signal(signal.SIGTERM)
        assert b"shutting down" in response.read()
    log = process.stderr.read().decode()
    assert (process.wait(30), process.stdout.read()) == (0, b"")
    assert "/v1/chat/completions unavailable | prompt 24 (0 cached)" in log
    assert "Traceback" not in log
    assert "made-up" not in greeting + log


def test_a_port_that_is_taken_is_refused_before_any_model_loads(edgespec):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(edgespec("serve", "-m", "./absent", "--port", taken.getsockname()[1]), "already in use")
    assert_refused(edgespec("serve", "-m", "./absent", "--port", 70000), "65535")
    assert_refused(edgespec("serve", "-m", "./absent", "--idle-unload", -1), "--idle-unload")


def test_clients_are_told_the_context_that_holds_for_each_model(start, hub, model, tiny):
    for name, length in (("us/long", 4096), ("us/short", 64)):
        hub.publish(name, tiny(max_position_embeddings=length))
        hub.place(name)
    process = start("serve", "-m", model, "--port", 0, "--context", 100, "--api-key", "made-up")
    greeting = next(line for line in process.stderr if b"Serving" in line).decode()
    assert "a context of 100 tokens" in greeting
    with closing(http.client.HTTPConnection(re.search(r"127\.0\.0\.1:\d+", greeting)[0], timeout=60)) as connection:

        def call(path, body=None):
            connection.request("POST" if body else "GET", path, body and json.dumps(body), {"x-api-key": "made-up"})
            return json.load(connection.getresponse())

        for name, context in (("us/short", 64), ("us/long", 100), (model.name, 100)):
            refusal = call("/v1/completions", {"model": name, "prompt": "word " * 100})["error"]["message"]
            assert f"maximum context length is {context} tokens" in refusal
            loaded = call(f"/v1/models/{name}")
            assert (loaded["id"], loaded["context_length"]) == (name, context)
