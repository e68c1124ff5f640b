"""Requests join and leave between rounds, share what they can, and fail alone."""

import contextlib
import itertools
import math
import subprocess
import sys

import pytest

import edgespec
from edgespec import InputError, limits
from tests.tiny import END, WIDTH

KINDS = ["llama", "gemma3", "qwen3_5", "mamba2"]
SYSTEM = "Answer in the manner of a ship's log, and mind the weather. " * 3
SETTINGS = {"max_tokens": 6, "temperature": 1, "seed": 3, "logit_bias": {END: -100}}
QUESTIONS = ["Wind?", "Rain today?", "How far to port?", "Wind?"]
# After "a" and "b" every token is banned.
RUNS_OUT = {"no_repeat_ngram": 1, "logit_bias": {token: -math.inf for token in range(WIDTH) if token not in (97, 98)}}


def passes_of(session, monkeypatch, runner=None):
    """A list that gains, for each pass, the number of rows of each of its sequences."""
    runner, passes = runner or session._model.runner, []
    run = runner.run

    def noting(batch, taps=()):
        passes.append([rows.tokens.size for rows in batch])
        return run(batch, taps)

    monkeypatch.setattr(runner, "run", noting)
    return passes


def alone(folder, requests, **options):
    with edgespec.load(folder, draft="none", prefix_cache_bytes=0) as session:
        replies = [next(session.generate([request], **options)) for request in requests]
    assert not any(reply.stats.cached_tokens for reply in replies)
    return [reply.tokens for reply in replies]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("together", [True, False], ids=["together", "in turn"])
def test_requests_that_share_a_system_prompt_read_it_once(tiny, either_backend, kind, together):
    session = edgespec.load(tiny(kind), draft=["ngram", tiny(kind)])
    batches = [QUESTIONS] if together else [[question] for question in QUESTIONS]
    options = {"system": SYSTEM, "draft_tokens": 2, **SETTINGS}
    first, *others = replies = [reply for batch in batches for reply in session.generate(batch, **options)]
    assert first.stats.cached_tokens == 0
    assert all(reply.stats.cached_tokens > len(SYSTEM) for reply in others)
    shares = [reply.stats.drafters["model"] for reply in replies]
    assert [share.accepted == share.drafted > 0 for share in shares] == [True] * len(QUESTIONS)
    assert [reply.tokens for reply in replies] == alone(tiny(kind), QUESTIONS, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("closed", [False, True])
def test_a_second_chat_reuses_the_system_prompt_of_the_first(tiny, kind, closed):
    session = edgespec.load(tiny(kind))
    first = session.chat(system=SYSTEM, **SETTINGS)
    first.send("Wind?")
    if closed:
        first.close()
    reply = session.chat(system=SYSTEM, **SETTINGS).send("Rain?")
    assert reply.stats.cached_tokens > len(SYSTEM)
    assert [reply.tokens] == alone(tiny(kind), ["Rain?"], system=SYSTEM, **SETTINGS)
    assert first.send("And now?").stats.cached_tokens > len(SYSTEM)


def test_a_chat_that_is_dropped_unclosed_goes_to_the_prefix_cache(tiny):
    session = edgespec.load(tiny("qwen3_5"))
    session.chat(system=SYSTEM, **SETTINGS).send("Wind?")
    next(session.generate(["Hi"], raw=True, max_tokens=1))
    assert session.activity.prefix_cache_bytes
    assert session.chat(system=SYSTEM, **SETTINGS).send("Rain?").stats.cached_tokens > len(SYSTEM)


@pytest.mark.parametrize("source", ["open chat", "closed chat", "job beside it"])
def test_a_request_takes_nothing_from_another_scope(tiny, source):
    session = edgespec.load(tiny(), draft="none")
    chat = session.chat(system=SYSTEM, **SETTINGS)
    if source == "job beside it":
        session.submit("Wind?", system=SYSTEM, **SETTINGS)
    else:
        chat.send("Wind?")
    if source == "closed chat":
        chat.close()

    def cached(scope):
        return session.submit("Wind?", system=SYSTEM, scope=scope, **SETTINGS).result().stats.cached_tokens > 0

    assert [cached(scope) for scope in ("clients", "clients", "")] == [False, True, True]


def test_a_recurrent_cache_learns_where_raw_prompts_part(tiny):
    session = edgespec.load(tiny("qwen3_5"))
    prompts = [SYSTEM + ending * 20 for ending in "abc"]
    replies = [next(session.generate([prompt], raw=True, **SETTINGS)) for prompt in prompts]
    assert [reply.stats.cached_tokens for reply in replies] == [0, 0, len(SYSTEM)]
    assert [reply.tokens for reply in replies] == alone(tiny("qwen3_5"), prompts, raw=True, **SETTINGS)


def test_a_draft_model_reads_a_shared_prefix_once_and_drafts_for_all_in_one_pass(tiny, monkeypatch):
    session = edgespec.load(tiny(), draft=tiny(seed=1))
    passes = passes_of(session, monkeypatch, session._engine.scheduler.drafters["model"].model.runner)
    prompts = [SYSTEM + ending for ending in "abc"]
    replies = list(session.generate(prompts, raw=True, draft_tokens=2, **SETTINGS))
    list(session.generate([SYSTEM + "d"], raw=True, draft_tokens=2, **SETTINGS))
    assert all(reply.stats.drafted for reply in replies)
    assert [1, 1, 1] in passes
    assert sum(rows for each in passes for rows in each if rows > 8) < 1.1 * len(SYSTEM)


def test_a_reply_goes_on_in_the_very_passes_that_read_a_long_prompt(tiny, monkeypatch):
    session = edgespec.load(tiny(), draft="none")
    running = session.sequence([1], **SETTINGS | {"max_tokens": 99})
    passes, step = passes_of(session, monkeypatch), session._model.prompt_step
    job = session.submit({"prompt": [2] * (3 * step + 1)}, raw=True, max_tokens=1)
    assert [len(session.advance([running])[0]) for _ in range(12)] == [1] * 12
    assert passes[:12] == [[1, step // 4]] * 12
    assert job.result().tokens
    assert running.run().tokens == session.sequence([1], **SETTINGS | {"max_tokens": 99}).run().tokens


def test_a_short_prompt_overtakes_a_long_one_and_a_result_comes_as_soon_as_it_can(tiny, monkeypatch):
    session = edgespec.load(tiny(), draft="none")
    passes = passes_of(session, monkeypatch)
    long = session.submit("x" * 1500, raw=True, max_tokens=1)
    replies = session.generate(["short", "y" * 1500], raw=True, max_tokens=2)
    next(replies)
    assert sum(map(sum, passes)) < 500
    replies.close()
    assert long.result().finish_reason in ("length", "eos")
    assert (session.activity.running, session.activity.waiting) == (0, 0)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_a_cancelled_request_leaves_what_it_had_read(tiny, kind):
    session = edgespec.load(tiny(kind))
    step = session._model.prompt_step
    job, waiting = (session.submit("z" * 3 * step, raw=True) for _ in "12")
    waiting.cancel()
    assert next(job).prompt_read == step + 1
    job.cancel()
    assert [each.result().finish_reason for each in (job, waiting)] == ["cancelled"] * 2
    assert session.submit("z" * 3 * step, raw=True, max_tokens=1).result().stats.cached_tokens == step


def test_a_request_that_runs_out_of_tokens_fails_alone_under_its_own_number(tiny, either_backend):
    session, requests = edgespec.load(tiny("qwen3_5")), ["x", "y", {"prompt": "z", **RUNS_OUT}, "w"]
    *before, error, after = session.generate(requests, raw=True, return_errors=True, **SETTINGS)
    assert isinstance(error, InputError)
    assert [reply.tokens for reply in (*before, after)] == alone(tiny("qwen3_5"), "xyw", raw=True, **SETTINGS)
    replies = session.generate(requests, raw=True, **SETTINGS)
    assert [next(replies).tokens for _ in before] == [reply.tokens for reply in before]
    with pytest.raises(InputError, match="Request 3: Every token is banned"):
        next(replies)


def test_a_round_by_hand_that_fails_for_one_sequence_gives_no_token_to_any(tiny, either_backend):
    session = edgespec.load(tiny("qwen3_5"), draft="none")
    sound, failing = session.sequence("x", **SETTINGS), session.sequence("z", **RUNS_OUT)
    with pytest.raises(InputError, match="Every token is banned"):
        for _ in range(3):
            session.advance([sound, failing])
    assert len(sound.reply.tokens) == len(failing.reply.tokens) == 2
    assert [sound.run().tokens] == alone(tiny("qwen3_5"), "x", raw=True, **SETTINGS)


def fail_past(monkeypatch, session, length, error):
    """Every pass raises that holds a sequence with more than `length` rows in its cache."""
    run = session._model.runner.run

    def failing(batch, taps=()):
        if any(rows.cache.length > length for rows in batch):
            raise error
        return run(batch, taps)

    monkeypatch.setattr(session._model.runner, "run", failing)


def test_running_out_of_memory_empties_the_prefix_cache_and_then_fails_one_request(tiny, monkeypatch):
    session = edgespec.load(tiny(), draft="none")
    list(session.generate([SYSTEM], **SETTINGS))
    run = session._model.runner.run
    fail_past(monkeypatch, session, 40, MemoryError)
    small, large = session.submit("x", raw=True, **SETTINGS), session.submit("y" * 200, raw=True)
    with pytest.raises(MemoryError):
        large.result()
    assert [small.result().tokens] == alone(tiny(), "x", raw=True, **SETTINGS)
    monkeypatch.setattr(session._model.runner, "run", run)
    assert next(session.generate([SYSTEM], **SETTINGS)).stats.cached_tokens == 0


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
@pytest.mark.parametrize("company", [0, 2])
@pytest.mark.parametrize("failing_pass", [1, 4, 5])
def test_caches_that_a_failed_device_touched_are_rebuilt(
    tiny, either_backend, monkeypatch, kind, company, failing_pass
):
    session, settings = edgespec.load(tiny(kind), draft="none"), SETTINGS | {"max_tokens": 12}
    run, passes, spoilt = session._model.runner.run, itertools.count(1), []

    def fail_once(batch, taps=()):
        assert not any(rows.cache is cache for rows in batch for cache in spoilt)
        if next(passes) == failing_pass:
            spoilt.extend(rows.cache for rows in batch)
            raise RuntimeError("[METAL] Command buffer execution failed: Internal Error")
        return run(batch, taps)

    monkeypatch.setattr(session._model.runner, "run", fail_once)
    jobs = [session.submit(letter * 5, raw=True, **settings) for letter in "bc"[:company]]
    sequence = session.sequence("a" * 5, **settings)
    with contextlib.suppress(*[] if company else [RuntimeError]):
        sequence.run()
    replies = [sequence.run(), *(job.result() for job in jobs)]
    assert len(spoilt) == 1 + company
    prompts = [letter * 5 for letter in "abc"[: 1 + company]]
    assert [reply.tokens for reply in replies] == alone(tiny(kind), prompts, raw=True, **settings)


@pytest.mark.parametrize("error", [RuntimeError, ZeroDivisionError])
def test_a_fault_that_one_request_always_causes_ends_only_that_one(tiny, either_backend, monkeypatch, error):
    session = edgespec.load(tiny(), draft="none")
    fail_past(monkeypatch, session, 41, error)
    sound, failing = (session.submit(prompt, raw=True, **SETTINGS) for prompt in ("x", "y" * 40))
    with pytest.raises(error):
        failing.result()
    assert [sound.result().tokens] == alone(tiny(), "x", raw=True, **SETTINGS)


def test_running_out_of_memory_while_a_cache_is_copied_fails_nobody(tiny, monkeypatch, notices):
    def fork(caches):
        raise MemoryError

    session = edgespec.load(tiny(), draft="none")
    monkeypatch.setattr("edgespec.session.caches.Caches.fork", fork)
    replies = list(session.generate(QUESTIONS, system=SYSTEM, **SETTINGS))
    assert [reply.tokens for reply in replies] == alone(tiny(), QUESTIONS, system=SYSTEM, **SETTINGS)
    assert ["prefix cache was emptied" in notice for notice in notices()] == [True]


def test_the_prefix_cache_is_capped_and_drops_the_least_recently_used(tiny):
    def cached(session, letter):
        return next(session.generate([letter * 100], raw=True, max_tokens=1)).stats.cached_tokens

    probe = edgespec.load(tiny(), draft="none")
    cached(probe, "a")
    cap = int(2.5 * probe.activity.prefix_cache_bytes)
    session = edgespec.load(tiny(), draft="none", prefix_cache_bytes=cap)
    assert [cached(session, letter) for letter in "abacab"] == [0, 0, 99, 0, 99, 0]
    assert 0 < session.activity.prefix_cache_bytes <= cap


def test_a_chat_that_is_reopened_is_not_held_twice(tiny, tmp_path):
    session = edgespec.load(tiny("qwen3_5"))
    with session.chat(system=SYSTEM, **SETTINGS) as chat:
        chat.send("Wind?")
        chat.save(tmp_path / "chat.edgespec")
    assert session.activity.prefix_cache_bytes
    session.resume(tmp_path / "chat.edgespec")
    assert not session.activity.prefix_cache_bytes


def test_requests_wait_for_a_place_and_too_many_are_refused(tiny):
    session = edgespec.load(tiny(), draft="none")
    jobs = [session.submit("a", raw=True, **SETTINGS) for _ in range(limits.WAITING_REQUESTS)]
    with pytest.raises(edgespec.QueueFullError, match="1,024 requests are waiting"):
        session.submit("a")
    next(jobs[0]), next(jobs[0])
    assert (session.activity.running, session.activity.waiting) == (64, 960)
    session.close()
    assert {job.result().finish_reason for job in jobs} == {"cancelled"}


def test_a_prediction_feeds_the_ngram_drafter(tiny):
    session = edgespec.load(tiny(), draft="ngram")
    settings = SETTINGS | {"max_tokens": 20, "draft_tokens": 4, "logit_bias": dict.fromkeys(range(97, 123), 30)}
    sequence = session.sequence("?", **settings)
    plain = sequence.run()
    sequence.restart("?", prediction=plain.text, **settings)
    predicted = sequence.run()
    assert predicted.tokens == plain.tokens
    assert predicted.stats.accepted >= 12 > plain.stats.accepted


def test_a_prediction_is_cut_to_the_context_on_the_thread_that_submits_it(tiny, monkeypatch, notices):
    session = edgespec.load(tiny(), draft="ngram", context=100)
    job = session.submit("?", raw=True, prediction="word " * 10**6, **SETTINGS)
    monkeypatch.setattr(session._model.tokenizer, "encode", None)
    assert [job.result().tokens] == alone(tiny(), "?", raw=True, **SETTINGS)
    assert notices() == ["A prediction is longer than the context, so only its start is used."]


def test_a_stream_that_is_still_open_when_python_exits_prints_nothing(tiny):
    script = "import edgespec, sys; edgespec.kept = edgespec.load(sys.argv[1]).chat().stream('Hi'); next(edgespec.kept)"
    result = subprocess.run([sys.executable, "-c", script, tiny()], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
