import json
import socket
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from PySide6.QtGui import QGuiApplication

from edgespec.models.loading.stores import cached_folder
from tests.tiny import make_model


@pytest.fixture
def taken_port(user):
    """The app is set to use a port that this test holds."""
    with socket.create_server(("127.0.0.1", 0)) as holder:
        user.workspace.preferences.set("port", holder.getsockname()[1])
        user.restart()
        yield


def ask(address, **fields):
    client = HTTPConnection(address.netloc, timeout=60)
    body = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "logit_bias": {"97": 100}} | fields
    client.request("POST", f"{address.path}/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
    return client


def test_the_switch_serves_whichever_model_is_loaded_beside_the_chat(taken_port, chatting, tmp_path):
    user, serving = chatting, chatting.workspace.serving
    user.click("Serve the model")
    user.click("Copy the address")
    address = urlsplit(QGuiApplication.clipboard().text())
    assert address.hostname == "127.0.0.1" and user.sees("is not free")

    endless = ask(address, stream=True, max_tokens=60_000)
    requests = user.find("Requests")
    user.send("Meanwhile")
    user.until(lambda: "Writing" in requests.item(0).text())
    assert len(user.replies()[0]) == 12
    requests.setCurrentRow(0)
    endless.close()
    user.until(lambda: "Ended early" in requests.item(0).text())
    plotted = user.window.speed.plots.rate.curve.yData
    assert user.sees("Request 1")
    assert list(plotted) == [point.rate for point in serving.requests[0].trace.points]

    user.load(str(make_model(tmp_path / "other")))
    user.find("Copy the address")
    client = ask(address, max_tokens=3)
    user.until(lambda: "Done · 3 tokens" in requests.item(0).text())
    assert json.load(client.getresponse())["model"] == "other"
    client.close()

    user.click("Serve the model")
    assert not user.sees("Request 1")
    user.until(lambda: is_free(address))


def test_a_refused_model_or_a_new_drafter_leaves_the_port_and_its_requests_alone(taken_port, chatting, model):
    user, loader = chatting, chatting.workspace.loader
    user.send("One")
    user.click("Serve the model")
    user.find("Copy the address")
    session, url = loader.loaded.session, user.workspace.serving.url
    with closing(ask(urlsplit(f"{url}/v1"), stream=True, max_tokens=60_000)) as client:
        stream, (request,) = client.getresponse(), served(user)
        user.load("./mistyped")
        assert user.sees("There is no folder")
        user.load(model, drafter="none")
        assert (loader.loaded.session, session.drafters, user.workspace.serving.url) == (session, (), url)
        written = request.trace.stats.generated_tokens
        user.until(lambda: request.trace.stats.generated_tokens > written + 5 or not request.live)
        assert request.live and stream.status == 200
    user.send("Two")
    assert len(user.replies()) == 2 and user.workspace.chat.stats.cached_tokens


def test_clients_are_answered_while_another_model_downloads(hub, taken_port, chatting, tiny):
    user = chatting
    hub.publish("owner/other", tiny(seed=1))
    hub.held = "model.safetensors"
    user.click("Serve the model")
    user.find("Copy the address")
    user.load("owner/other", wait=False)
    user.until(lambda: "model.safetensors" in hub.fetched())
    with closing(ask(urlsplit(f"{user.workspace.serving.url}/v1"), max_tokens=3)) as client:
        assert json.load(client.getresponse())["usage"]["completion_tokens"] == 3
    assert not user.workspace.loader.loaded and not cached_folder("owner/other")
    hub.release.set()
    user.until_idle()
    assert user.workspace.loader.loaded.choice.model == "owner/other"


def served(user):
    user.until(lambda: user.workspace.serving.requests)
    return user.workspace.serving.requests


def is_free(address):
    with socket.socket() as probe:
        return probe.connect_ex((address.hostname, address.port)) != 0
