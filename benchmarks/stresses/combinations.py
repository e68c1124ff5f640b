"""The same tokens, whatever drafts, shares the pass, is cached or carries the request.

A trial is a random model with random drafters, and 20 random requests. Each request's tokens are compared with those
that it gets alone, from a session with no drafter and no prefix cache.
"""

import json
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import edgespec
from benchmarks.stresses.reporting import report, require
from benchmarks.stresses.requests import Request, make_seeing_agent, random_request
from benchmarks.stresses.serving import post
from tests.chat.dialects import write_dialect
from tests.drafters.test_translated import make_pieces, make_twin
from tests.seeing import FAMILIES
from tests.tiny import KINDS

_REQUESTS = 20
_THINKING_DIALECTS = ("tagged", "calls in content", "bracketed", "channels")


@dataclass(frozen=True)
class _Trial:
    model: Path
    sees: bool
    backend: str
    weights: dict[str, Any]  # options of `load` for both sessions
    drafting: dict[str, Any]  # and for the one under test
    translates: bool


def run(folder: Path, trials: range) -> None:
    began, seen = time.perf_counter(), Counter[str]()
    for number in trials:
        dice, place = random.Random(number), folder / str(number)
        trial = _random_trial(dice, place)
        requests = [random_request(dice, seed, sees=trial.sees) for seed in range(_REQUESTS)]
        drafted = [request | {"draft_tokens": dice.choice([None, 1, 2, 3, 5, 9])} for request in requests]
        served = {seed for seed in range(_REQUESTS) if dice.random() < 0.4}
        with mock.patch.dict(os.environ, EDGESPEC_BACKEND=trial.backend):
            with edgespec.load(trial.model, draft="none", prefix_cache_bytes=0, **trial.weights) as session:
                expected = [next(session.generate([request])) for request in requests]
            replies = _together(trial, drafted, served, at_once=dice.choice([1, 3, 8]))
        for request, plain, reply in zip(drafted, expected, replies, strict=True):
            require(_said(reply) == _said(plain), f"in trial {number}, {trial}, {request} gave {reply}, not {plain}")
            seen.update(_features(trial, request, reply, request["seed"] in served))
    report(f"{len(trials) * _REQUESTS:,} requests gave the same tokens", began)
    print(", ".join(f"{feature}: {count}" for feature, count in seen.most_common()))


def _random_trial(dice: random.Random, folder: Path) -> _Trial:
    kind, sees = dice.choice(list(KINDS)), dice.random() < 0.35
    if sees:
        model = make_seeing_agent(folder / "model", dice.choice(FAMILIES))
    else:
        model = write_dialect(folder / "model", dice.choice(_THINKING_DIALECTS), kind)
    translates = dice.random() < 0.4
    if translates:
        drafter = make_twin(folder / "twin", kind) if dice.random() < 0.7 else make_pieces(folder / "pieces")
    else:
        drafter = model
    draft = dice.choice([[drafter], [drafter], [drafter, "ngram"]] + ([] if translates else [["ngram"]]))
    weights = {} if sees else dice.choice([{}, {"bits": 8}, {"bits": 4}, {"bits": 8, "kv_bits": 8}])
    drafting = {"draft": draft, "prefix_cache_bytes": dice.choice([300_000, 50_000_000])}
    # Plain MLX rounds a quantized cache differently for other numbers of rows, and says so in `Stats.exact`.
    backend = "mlx" if not weights and dice.random() < 0.25 else "cpu"
    return _Trial(model, sees, backend, weights, drafting, translates)


def _together(trial: _Trial, requests: list[Request], served: set[int], at_once: int) -> list[edgespec.Reply]:
    watched: dict[int, edgespec.Reply] = {}  # by seed

    def watch(route: str, job: edgespec.Job, chunk: edgespec.Chunk | None) -> None:
        if chunk and chunk.reply:
            watched[chunk.reply.seed] = chunk.reply

    def ask(request: Request) -> edgespec.Reply:
        seed = request["seed"]
        if seed not in served:
            return session.submit(request).result()
        status, text = post(server, request | {"stream": bool(seed % 2)})
        require(status == 200, f"{request} was answered with {status}: {text}")
        require(_content(text) == watched[seed].text, f"the server sent {text} for {watched[seed]}")
        return watched[seed]

    with edgespec.Worker() as worker:
        session = worker.call(edgespec.load, trial.model, **trial.weights, **trial.drafting).result()
        with edgespec.Server(session, port=0, watch=watch).start(worker) as server, ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(ask, requests))


def _content(answer: str) -> str:
    if not answer.startswith("data: "):
        return json.loads(answer)["choices"][0]["message"]["content"] or ""
    events = [json.loads(line.removeprefix("data: ")) for line in answer.split("\n") if line.startswith("data: {")]
    return "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])


def _said(reply: edgespec.Reply) -> tuple[object, ...]:
    calls = [call["function"] for call in reply.tool_calls]
    return reply.tokens, reply.text, reply.thinking, calls, reply.finish_reason


def _features(trial: _Trial, request: Request, reply: edgespec.Reply, served: bool) -> list[str]:
    """What a request turned out to exercise."""
    stats = reply.stats
    features = {
        "a schema or pattern": "schema" in request or "regex" in request,
        "tools": "tools" in request,
        "a whole tool call": reply.tool_calls,
        "thinking under a budget": "think_budget" in request and stats.thinking_tokens,
        "pictures": any(isinstance(message["content"], list) for message in request["messages"]),
        "accepted drafts": stats.accepted,
        "rejected drafts": stats.drafted > stats.accepted,
        "translated drafts": trial.translates and any(name != "ngram" for name in stats.drafters),
        "a shared prefix": stats.cached_tokens,
        "the server": served,
        "plain MLX": trial.backend == "mlx",
    }
    return [name for name, present in features.items() if present]
