"""Models load on demand, stay while they fit, and take turns."""

import gc
import json
import threading
import time
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest

import edgespec
from edgespec.chat import model_kinds, pool as pool_module, residents
from edgespec.models import memory
from edgespec.server import exchange
from tests.server.rig import CHAT, ENDLESS, asking, until

A, B, C, SMALL = "us/a", "us/b", "us/c", "us/small"
LARGE = {"hidden_size": 256, "intermediate_size": 2048, "max_position_embeddings": 65536}
LONG = ENDLESS | {"max_tokens": 60_000, "stream": True}


class Served:
    """A server that starts with A, on a machine that has room for the weights of so many large models."""

    def __init__(self, stack, monkeypatch, size, *, room, **options):
        gc.collect()
        memory.evict_all()
        usable = int((memory.held_bytes() + (room + 0.5) * size) / 0.9)
        monkeypatch.setattr("edgespec.chat.residents.usable_memory", lambda: usable)
        self._stack, self.lines, self.pool = stack, [], edgespec.ModelPool()
        self.worker = stack.enter_context(edgespec.Worker())
        self.worker.call(self.pool.add, options.pop("model", A), draft="none").result()
        self.server = edgespec.Server(self.pool, port=0, log=self.lines.append, **options)
        stack.enter_context(self.server.start(self.worker))

    def send(self, model, text="Hello", **fields):
        client = self._stack.enter_context(closing(HTTPConnection(self.server.url.removeprefix("http://"), timeout=30)))
        client.request("POST", CHAT, json.dumps(asking(CHAT, text, model=model, **fields)))
        return client

    def ask(self, model, text="Hello", **fields):
        return json.load(self.send(model, text, **fields).getresponse())

    def keep_busy(self, model):
        client = self.send(model, **LONG)
        client.stream = client.getresponse()
        until(lambda: model in self.pool.loaded and self.pool.loaded[model].busy)
        return client

    @property
    def loaded(self):
        return set(self.pool.loaded)

    @property
    def loads(self):
        return [line.split()[1].rstrip(".") for line in self.lines if line.startswith("Loading")]


@pytest.fixture
def serve(hub, tiny, monkeypatch):
    monkeypatch.delenv("EDGESPEC_API_KEY", raising=False)
    for name in (A, B, C, SMALL):
        hub.publish(name, tiny() if name == SMALL else tiny(**LARGE))
        hub.place(name)
    with ExitStack() as stack:
        yield partial(Served, stack, monkeypatch, (tiny(**LARGE) / "model.safetensors").stat().st_size)


def test_models_stay_while_they_fit_and_the_least_recently_used_goes_first(serve):
    served = serve(room=2)
    assert [served.ask(model)["model"] for model in (B, A, B, "any other name")] == [B, A, B, A]
    assert served.loads == [B]
    assert served.ask(C)["model"] == C and served.loaded == {A, C}
    assert served.ask(B)["model"] == B and served.loaded == {B, C}
    assert served.ask("any other name")["model"] == A and f"Loading {A} in place of {C}." in served.lines
    served.server.close()
    until(lambda: served.loaded == {A})


def test_a_small_model_stays_if_its_going_would_not_help(serve):
    served = serve(room=1)
    assert [served.ask(model)["model"] for model in (SMALL, A, B)] == [SMALL, A, B]
    assert served.loaded == {SMALL, B}


def test_an_idle_model_goes_before_a_busy_one_and_replies_go_on_through_its_load(serve, monkeypatch):
    written, during = [], []

    def load(name, *, progress, **options):
        def slowly(step):
            time.sleep(0.02)
            during.append(len(written))
            progress(step)

        return edgespec.load(name, progress=slowly, **options)

    served = serve(room=2, watch=lambda route, job, chunk: written.append(chunk))
    served.keep_busy(A)
    served.ask(B)
    monkeypatch.setattr(pool_module, "load", load)
    assert served.ask(C)["model"] == C and served.loaded == {A, C} and served.pool.session.busy
    assert during[-1] > during[0]


def test_a_model_that_must_wait_is_not_overtaken_by_later_requests_for_the_one_in_its_way(serve, monkeypatch):
    monkeypatch.setattr(exchange, "HEARTBEAT_SECONDS", 0.3)
    served = serve(room=1)
    first, running = served.pool.session, served.keep_busy(A)
    waiting = [served.send(B, stream=True).getresponse() for _ in range(3)]  # whose heartbeats have begun
    assert served.ask(SMALL)["model"] == SMALL  # which is in nobody's way
    later = served.send(A, **LONG).getresponse()
    assert first.activity.running == 1 and served.loads == [SMALL]
    running.stream.close()
    running.close()
    assert all(b"[DONE]" in response.read() for response in waiting)
    until(lambda: served.loads == [SMALL, B, A] and served.pool.session and served.pool.session.busy)
    assert later.status == 200


def test_a_request_that_gives_up_waiting_holds_up_no_other(serve, monkeypatch):
    monkeypatch.setattr(exchange, "HEARTBEAT_SECONDS", 0.3)
    served = serve(room=1)
    served.keep_busy(A)
    with closing(served.send(B, stream=True)) as client:
        client.getresponse().close()
    assert served.ask(A)["model"] == A
    assert served.loads == [] and served.pool.session.busy


def test_replies_go_on_while_a_model_is_checked(serve, monkeypatch):
    served, entered, going, check = serve(room=2), threading.Event(), threading.Event(), pool_module.open_model
    monkeypatch.setattr(pool_module, "open_model", lambda *given: (entered.set(), going.wait(60), check(*given))[-1])
    waiting = served.send(B)
    assert entered.wait(30) and served.ask(A)["model"] == A
    going.set()
    assert json.load(waiting.getresponse())["model"] == B


def test_a_model_has_its_whole_context_and_an_idle_one_gives_way_to_it(serve, notices, monkeypatch):
    monkeypatch.setattr("edgespec.session.engine.usable_memory", lambda: residents.usable_memory())
    served = serve(room=3)
    alone = served.pool.session.context_length
    served.ask(B), served.ask(C)
    assert served.pool.loaded[C].context_length == alone < LARGE["max_position_embeddings"]
    served.pool.loaded[C]._engine.scheduler.budget_bytes = memory.held_bytes() + 2**19
    assert served.ask(C, "word " * 400)["usage"]["prompt_tokens"] > 2000
    assert served.loaded == {B, C} and f"Memory is short, so {A} was unloaded." in notices()


def test_a_request_that_lacks_the_memory_of_another_model_s_is_not_told_to_shorten_itself(serve):
    served = serve(room=2)
    served.ask(B)
    served.pool.loaded[B]._engine.scheduler.budget_bytes = memory.held_bytes() + 2**19
    served.pool.residents.hold(A)
    refusal = served.send(B, "word " * 400).getresponse()
    assert (refusal.status, refusal.headers["retry-after"]) == (503, "1") and served.loaded == {A, B}


def test_a_reply_that_needs_a_busy_model_s_memory_waits_for_it_and_is_not_overtaken(serve, monkeypatch):
    monkeypatch.setattr(exchange, "HEARTBEAT_SECONDS", 0.3)
    served = serve(room=2)
    served.ask(B)
    first, second = served.pool.session, served.pool.loaded[B]
    second._engine.scheduler.budget_bytes = memory.held_bytes() + 2**19
    beside = []  # at each load, whether the reply that had paused was still open
    monkeypatch.setattr(pool_module, "load", lambda *a, **k: beside.append(second.busy) or edgespec.load(*a, **k))
    running, waiting = served.keep_busy(A), served.send(B, "word " * 400)
    until(lambda: second.activity.paused)
    served.send(SMALL, stream=True).getresponse()  # whose heartbeat shows that the server has looked meanwhile
    later = served.send(A, **LONG).getresponse()
    assert first.activity.running == 1
    running.stream.close()
    running.close()
    assert json.load(waiting.getresponse())["usage"]["prompt_tokens"] > 2000
    until(lambda: len(beside) == 2)
    assert first.closed and later.status == 200 and not any(beside)


def test_an_idle_model_is_unloaded_in_time_and_comes_back_for_a_request(serve):
    served = serve(room=2, idle_unload=0.05)
    until(lambda: not served.loaded)
    served.keep_busy(A)
    assert served.ask(B)["model"] == B
    until(lambda: f"Unloaded {B}, which was idle." in served.lines)
    assert served.loaded == {A} and served.pool.session.busy


def test_a_request_s_keep_alive_replaces_the_server_s(serve, monkeypatch):
    def keeping(self, service, route, body, model, spell, keep_alive=None):
        seen.append(service.models)
        init(self, service, route, body, model, spell, body.model_extra.get("stay"))

    seen, init = [], exchange.Exchange.__init__
    monkeypatch.setattr(exchange.Exchange, "__init__", keeping)
    served = serve(room=3, idle_unload=1000)
    served.ask(B, stay=-1), served.ask(B), served.ask(C, stay=0)
    until(lambda: served.loaded == {A, B})
    assert {each.name: each.expires_in for each in seen[0].loaded()} == {A: pytest.approx(1000, abs=60), B: None}
    seen[0].unload(B)
    until(lambda: served.loaded == {A})


def test_a_model_of_another_kind_can_be_the_main_one_and_is_refused_for_a_chat(serve, monkeypatch):
    def load(name, progress):
        return SimpleNamespace(closed=False, busy=False, context_length=8, weight_bytes=0, close=lambda: None)

    kind = model_kinds.Kind("sorter", lambda folder: "small" in str(folder), lambda name, folder: 0, load)
    monkeypatch.setattr(model_kinds, "KINDS", [kind])
    served = serve(room=2, model=SMALL)
    assert f"takes a language model, and {SMALL} is a sorter" in served.ask("any")["error"]["message"]
    assert served.ask(A)["model"] == A and served.pool.loaded[A].drafters == ()
    with pytest.raises(edgespec.ModelError, match="not a language model"):
        served.worker.call(served.pool.load, SMALL).result()


def test_idle_unload_needs_a_time_and_a_way_to_load_again(rig):
    with pytest.raises(edgespec.UsageError, match="pool or `load`"):
        edgespec.Server(rig.session, port=0, idle_unload=5)
    with pytest.raises(edgespec.InputError, match="seconds"):
        edgespec.Server(rig.session, port=0, load=edgespec.load, idle_unload=float("nan"))
