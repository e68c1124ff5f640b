"""Models load on demand, stay while they fit, and take turns."""

import gc
import json
import math
import threading
import time
from contextlib import ExitStack, closing
from datetime import datetime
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

    def __init__(self, stack, monkeypatch, size, *, room, on_unload=None, **options):
        gc.collect()
        memory.evict_all()
        usable = int((memory.held_bytes() + (room + 0.5) * size) / 0.9)
        monkeypatch.setattr("edgespec.chat.residents.usable_memory", lambda: usable)
        self._stack, self.lines, self.pool = stack, [], edgespec.ModelPool(on_unload=on_unload)
        self.worker = stack.enter_context(edgespec.Worker())
        self.worker.call(self.pool.add, options.pop("model", A), draft="none").result()
        self.server = edgespec.Server(self.pool, port=0, log=self.lines.append, **options)
        stack.enter_context(self.server.start(self.worker))

    def another_server(self, given, **options):
        """Requests go to it from now on."""
        self.server = edgespec.Server(given, port=0, **options)
        return self.server.start(self.worker)

    def request(self, route, body):
        client = self._stack.enter_context(closing(HTTPConnection(self.server.url.removeprefix("http://"), timeout=30)))
        client.request("POST" if body else "GET", route, body and json.dumps(body))
        return client

    def call(self, route, body=None):
        return json.load(self.request(route, body).getresponse())

    def send(self, model, text="Hello", **fields):
        return self.request(CHAT, asking(CHAT, text, model=model, **fields))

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


def leave_little_memory(session):
    """A long prompt then needs another model's weights to go."""
    session._engine.scheduler.budget_bytes = memory.held_bytes() + 2**19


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
    leave_little_memory(served.pool.loaded[C])
    assert served.ask(C, "word " * 400)["usage"]["prompt_tokens"] > 2000
    assert served.loaded == {B, C} and f"Memory is short, so {A} was unloaded." in notices()


def test_a_given_session_gets_the_memory_of_an_idle_model(serve):
    served = serve(room=2)
    with served.another_server(served.pool.session, load=partial(edgespec.load, draft="none")):
        served.ask(B)
        leave_little_memory(served.pool.session)
        assert served.ask(A, "word " * 400)["usage"]["prompt_tokens"] > 2000


def test_a_request_that_lacks_the_memory_of_a_model_that_must_stay_is_not_told_to_shorten_itself(serve):
    def refuse():
        raise edgespec.EdgespecError("Its chat cannot be stored.")

    served = serve(room=2, on_unload=refuse)
    served.ask(B)
    leave_little_memory(served.pool.loaded[B])
    refusal = served.send(B, "word " * 400).getresponse()
    assert (refusal.status, refusal.headers["retry-after"]) == (503, "1") and served.loaded == {A, B}


def test_a_reply_waits_for_a_model_that_is_held_without_work_but_two_never_wait_for_each_other(serve):
    served = serve(room=2)
    served.ask(B)
    first, second = served.pool.residents.hold(A), served.pool.loaded[B]  # as a request does, around its work
    leave_little_memory(first.model), leave_little_memory(second)
    waiting = served.send(B, "word " * 400)
    until(lambda: second.activity.paused)
    with pytest.raises(edgespec.MemoryLimitError):
        list(first.model.submit("word " * 400))
    served.pool.residents.release(first)
    assert json.load(waiting.getresponse())["usage"]["prompt_tokens"] > 2000


def test_a_reply_waits_for_the_memory_that_a_load_takes_in_passing(serve, monkeypatch):
    def load(name, *, progress, **options):
        scheduler = first._engine.scheduler
        budget, scheduler.budget_bytes = scheduler.budget_bytes, 0
        while first.busy and not first.activity.paused:
            progress(edgespec.Progress(stage="hash", model=name, done=0, total=1))
        scheduler.budget_bytes = budget
        return edgespec.load(name, **options)

    served = serve(room=2)
    first, _ = served.pool.session, served.keep_busy(A)
    monkeypatch.setattr(pool_module, "load", load)
    assert served.ask(SMALL)["model"] == SMALL and first.busy


def test_a_reply_that_needs_the_memory_of_a_chat_s_model_lets_the_chat_end_first(serve, monkeypatch):
    def chat():
        for _ in served.pool.take_turns(served.pool.session.chat().stream("Hi", max_tokens=400, logit_bias={97: 100})):
            if not jobs:
                leave_little_memory(second)
                jobs.append(second.submit("word " * 400, max_tokens=1))
        return second.activity.paused, sum(evicted)

    served, jobs, evicted = serve(room=2), [], []
    served.ask(B)
    second, scheduler = served.pool.loaded[B], served.pool.session._engine.scheduler
    evict = scheduler.evict_idle
    monkeypatch.setattr(scheduler, "evict_idle", lambda: evicted.append(evict()) or evicted[-1])
    assert served.worker.call(chat).result() == (1, 1)


def test_a_reply_that_needs_a_busy_model_s_memory_waits_for_it_and_is_not_overtaken(serve, monkeypatch):
    monkeypatch.setattr(exchange, "HEARTBEAT_SECONDS", 0.3)
    served = serve(room=2)
    served.ask(B)
    first, second = served.pool.session, served.pool.loaded[B]
    leave_little_memory(second)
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


@pytest.mark.parametrize("idle_unload", [1000, math.inf])
def test_a_request_s_keep_alive_replaces_the_server_s(serve, idle_unload):
    served = serve(room=3, idle_unload=idle_unload)
    for fields in ({"model": B, "keep_alive": -1}, {"model": B}, {"model": C, "keep_alive": 0}):
        served.call("/api/generate", {"prompt": "Hi", "stream": False, "options": {"num_predict": 1}} | fields)
    until(lambda: served.loaded == {A, B})
    ends = {each["name"].removesuffix(":latest"): each["expires_at"] for each in served.call("/api/ps")["models"]}
    left = {name: datetime.fromisoformat(end).timestamp() - time.time() for name, end in ends.items()}
    assert left == pytest.approx({A: min(idle_unload, 1e9), B: 1e9}, abs=60)
    served.call("/api/generate", {"model": B, "keep_alive": 0})
    until(lambda: served.loaded == {A})


def test_a_server_that_ends_leaves_the_models_that_it_was_given_or_that_another_is_using(serve):
    served = serve(room=3)
    served.worker.call(served.pool.add, B).result()
    first = served.server
    with served.another_server(served.pool):
        served.ask(SMALL)
        served.server = first
        served.keep_busy(C)
    served.worker.call(int).result()  # which follows the unloading
    assert served.loaded == {A, B, C} and served.pool.loaded[C].busy


def test_a_folder_with_a_model_s_name_is_served_only_if_the_user_has_loaded_it(serve, tiny, tmp_path, monkeypatch):
    served, folder = serve(room=2), tiny(seed=1)
    (tmp_path / B).parent.mkdir()
    (tmp_path / B).symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    assert "also a folder" in served.ask(B)["error"]["message"] and served.loaded == {A}
    served.worker.call(served.pool.add, B).result()
    assert served.ask(B)["model"] == folder.name


def test_a_load_function_that_gives_a_closed_session_fails_its_request(serve):
    def load(name):
        with edgespec.load(name, draft="none") as session:
            return session

    served = serve(room=2)
    with served.another_server(served.pool.session, load=load):
        assert "no open model" in served.ask(SMALL)["error"]["message"]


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
