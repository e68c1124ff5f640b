"""An error in a step costs caches and time, and ends a request only if it keeps coming."""

from itertools import count

import pytest

import edgespec
from edgespec.models import memory
from tests.session.test_memory import LETTERS, WIDE, bound_steps, price, squeeze
from tests.session.test_scheduler import alone


@pytest.mark.parametrize("failures", [1, 1000])
def test_a_device_error_that_shows_while_memory_is_freed_spares_the_worker(tiny, either_backend, monkeypatch, failures):
    def free():
        if next(calls) < failures:
            raise RuntimeError("[METAL] Command buffer execution failed")

    calls, settings = count(), LETTERS | {"max_tokens": 4, "seed": 1}
    with edgespec.Worker() as worker:
        session = worker.call(edgespec.load, tiny(**WIDE), draft="none").result()
        worker.call(lambda: squeeze(session, 1.3 * price(session, 950))).result()
        session.submit("a" * 900, **settings).result()
        with monkeypatch.context() as patch:
            patch.setattr(memory, "release_freed_memory", free)
            tokens = session.submit("b" * 900, **settings).result().tokens
        assert next(calls) > 0
        assert session.submit("b" * 900, **settings).result().tokens == tokens


def fail_once(monkeypatch, owner, name, message):
    """The next call raises. The list that is returned gains the error then."""
    function, raised = getattr(owner, name), []

    def call(*arguments):
        if not raised:
            raised.append(message)
            raise RuntimeError(message)
        return function(*arguments)

    monkeypatch.setattr(owner, name, call)
    return raised


def test_a_device_error_that_shows_after_an_allocation_has_failed_spares_the_worker(tiny, monkeypatch):
    settings = LETTERS | {"max_tokens": 4, "seed": 1}
    with edgespec.Worker() as worker:
        session = worker.call(edgespec.load, tiny(), draft="none").result()
        tokens = session.submit("a" * 100, **settings).result().tokens
        first = fail_once(monkeypatch, session._engine.scheduler._decoder, "advance", "[metal::malloc] no memory")
        second = fail_once(monkeypatch, memory, "release_freed_memory", "[METAL] Command buffer execution failed")
        assert (session.submit("a" * 100, **settings).result().tokens, len(first + second)) == (tokens, 2)


def test_a_device_error_after_a_failed_pass_ends_no_request(tiny, monkeypatch):
    session, settings = edgespec.load(tiny(), draft="none"), LETTERS | {"max_tokens": 9, "seed": 1}
    prompts = [letter * 20 for letter in "abcd"]
    jobs = [session.submit(prompt, **settings) for prompt in prompts]
    for owner, name in ((session._engine.scheduler._decoder, "advance"), (memory, "make_room")):
        next(jobs[0])
        raised = fail_once(monkeypatch, owner, name, "[METAL] Command buffer execution failed")
        next(chunk for chunk in jobs[0] if raised)
    assert [list(job.result().tokens) for job in jobs] == alone(tiny(), prompts, **settings)


def test_an_error_in_every_step_ends_the_requests(tiny, monkeypatch):
    session = edgespec.load(tiny(), draft="none")
    bound_steps(session, 5)
    monkeypatch.setattr(memory, "make_room", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        session.submit("Hi").result()


def test_a_reply_goes_on_while_a_long_prompt_from_a_failed_pass_is_read(tiny, monkeypatch):
    session = edgespec.load(tiny(), draft="none")
    reply = session.submit("Hi", max_tokens=300, **LETTERS)
    next(chunk for chunk in reply if chunk.token)
    long = session.submit("x" * 2000, raw=True, max_tokens=1)
    raised = fail_once(monkeypatch, session._engine.scheduler._decoder, "advance", "A passing fault")
    long.result(), reply.cancel()
    assert raised and len(reply.result().tokens) > 4


def test_a_reply_goes_on_beside_a_long_prompt_that_came_before_it_and_failed_with_it(tiny, monkeypatch):
    session = edgespec.load(tiny(), draft="none")
    long, reply = session.submit("x" * 2000, raw=True, max_tokens=1), session.submit("Hi", max_tokens=300, **LETTERS)
    next(chunk for chunk in reply if chunk.token)
    raised = fail_once(monkeypatch, session._engine.scheduler._decoder, "advance", "A passing fault")
    long.result(), reply.cancel()
    assert raised and len(reply.result().tokens) > 4


def test_an_error_that_a_cancelled_request_met_does_not_count_against_the_next(tiny, monkeypatch):
    session = edgespec.load(tiny(), draft="none")
    cancelled = session.submit("Hi")
    first = fail_once(monkeypatch, memory, "make_room", "A passing fault")
    session._engine.step()
    cancelled.cancel(), cancelled.result()
    second = fail_once(monkeypatch, memory, "make_room", "Another")
    assert (len(session.submit("Hi", max_tokens=5, **LETTERS).result().tokens), len(first + second)) == (5, 2)
