"""Ten times the requests that can run at once, with ten times the prompts that the prefix cache can keep."""

import random
import time
from collections import deque
from pathlib import Path

import edgespec
from benchmarks.stresses.reporting import megabytes, report, require
from edgespec import limits
from tests.tiny import END, make_model

_AT_ONCE = 10 * limits.LIVE_SEQUENCES
_REQUESTS = 2 * _AT_ONCE
_SYSTEMS = 200
_CHECK_EVERY = 20
_SETTINGS = {"max_tokens": 6, "temperature": 0.9, "draft_tokens": 2, "logit_bias": {END: -100}}


def run(folder: Path) -> None:
    for kind in ("llama", "gemma3", "qwen3_5"):  # full, windowed and recurrent caches
        _load(make_model(folder / kind, kind))


def _load(model: Path) -> None:
    dice, began = random.Random(0), time.perf_counter()
    systems = ["".join(dice.choices("abcdefgh ", k=80)) for _ in range(_SYSTEMS)]
    requests = [
        {"prompt": f"Question {seed}?", "system": dice.choice(systems), "seed": seed, **_SETTINGS}
        for seed in range(_REQUESTS)
    ]
    with edgespec.load(model, draft="none") as session:
        next(session.generate(requests[:1]))
        room = session.activity.prefix_cache_bytes * _SYSTEMS // 10
    with edgespec.load(model, draft="none", prefix_cache_bytes=0) as session:
        alone = {request["seed"]: next(session.generate([request])).tokens for request in requests[::_CHECK_EVERY]}

    jobs: deque[edgespec.Job] = deque()
    replies, memory = [], []
    with edgespec.Worker() as worker:
        session = worker.call(edgespec.load, model, draft="ngram", prefix_cache_bytes=room).result()
        while len(replies) < _REQUESTS:
            for request in requests[len(replies) + len(jobs) : len(replies) + _AT_ONCE]:
                jobs.append(session.submit(request))
            if len(replies) % 10 == 0:
                dice.choice(jobs).cancel()
            replies.append(jobs.popleft().result())
            activity = session.activity
            require(activity.running <= limits.LIVE_SEQUENCES, f"{activity.running} sequences ran at once")
            require(activity.prefix_cache_bytes <= room, "the prefix cache outgrew its room")
            memory.append(megabytes())
        activity = worker.call(lambda: session.activity).result()
        require(not (activity.running or activity.waiting), f"{activity} is left over")

    whole = [reply for reply in replies if reply.finish_reason != "cancelled"]
    require(all(len(reply.tokens) == _SETTINGS["max_tokens"] for reply in whole), "a reply was cut short")
    require(len(whole) >= _REQUESTS * 0.9, "a request was cancelled unasked")
    require(all(reply.tokens == alone[reply.seed] for reply in whole if reply.seed in alone), "a reply differs")
    shared = sum(reply.stats.cached_tokens > 80 for reply in whole)
    report(
        f"{model.name}: {_REQUESTS:,} requests, {_AT_ONCE} at once; {_REQUESTS - len(whole)} cancelled, {shared} found "
        f"their system prompt; peak {max(memory[:_AT_ONCE])} MB in the first half and {max(memory)} MB in all",
        began,
    )
