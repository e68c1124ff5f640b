"""What is kept of a request: a line in the log, and counts for `/metrics`. Neither holds a client's text."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import quote

import mlx.core as mx

from edgespec.chat.model_kinds import Pooled
from edgespec.chat.session import Session
from edgespec.errors import UsageError
from edgespec.session.results import Stats

# By the field of `Stats` or of `Activity`: the metric's name and meaning.
_COUNTED = {
    "prompt_tokens": ("prompt_tokens", "Tokens in prompts, cached or not."),
    "cached_tokens": ("cached_tokens", "Tokens in prompts that came from the prefix cache."),
    "generated_tokens": ("generated_tokens", "Tokens in replies."),
    "drafted": ("drafted_tokens", "Draft tokens that were verified."),
    "accepted": ("accepted_tokens", "Draft tokens that were accepted."),
}
_ACTIVITY = {
    "running": ("running_sequences", "Sequences that are being read or extended."),
    "waiting": ("waiting_sequences", "Sequences in the queue."),
    "paused": ("paused_sequences", "Sequences that were preempted, and wait for memory."),
    "used_bytes": ("memory_used_bytes", "What counts against the memory budget."),
    "budget_bytes": ("memory_budget_bytes", "The most that weights and caches may take."),
    "prefix_cache_bytes": ("prefix_cache_bytes", "What the prefix cache holds."),
}
_OF_THE_PROCESS = ("used_bytes", "budget_bytes")  # the other fields of `Activity` add up over the sessions
_WAITS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)  # seconds


class _Metrics:
    def __init__(self) -> None:
        from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        named: dict[str, Any] = {"namespace": "edgespec", "registry": self.registry}
        self.requests = Counter("requests", "Requests that ended.", ["route", "outcome"], **named)
        self.counts = {field: Counter(*metric, **named) for field, metric in _COUNTED.items()}
        self.gauges = {field: Gauge(*metric, **named) for field, metric in _ACTIVITY.items()}
        self.memory = Gauge("memory_bytes", "What MLX holds: weights and caches.", **named)
        self.models = Gauge("loaded_models", "Models in memory.", **named)
        self.first_token = Histogram("first_token_seconds", "The wait for a first token.", buckets=_WAITS, **named)


class Meter:
    """For the event loop's thread."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log

    def record(self, route: str, outcome: str, choices: Sequence[Stats] = (), *, about: str = "") -> None:
        """`outcome` is "ok", "disconnected" or the code of a failure. `about` is the path or field at fault."""
        self._metrics.requests.labels(route, outcome).inc()
        for stats in choices:
            for name, counter in self._metrics.counts.items():
                counter.inc(getattr(stats, name))
            if stats.generated_tokens:
                self._metrics.first_token.observe(stats.first_token_seconds)
        heading = f"{route} {outcome} {quote(about[:80], '/[]', errors='replace')}".rstrip()
        self._log(" | ".join([heading, *(_summary(choices) if choices else [])]))

    def exposition(self, models: Collection[Pooled]) -> tuple[bytes, str]:
        """The body of `/metrics`, and its media type."""
        from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

        activities = []
        for session in [model for model in models if isinstance(model, Session)]:
            with contextlib.suppress(UsageError):  # it has been unloaded meanwhile
                activities.append(session.activity)
        for name, gauge in self._metrics.gauges.items():
            values = [getattr(activity, name) for activity in activities]
            gauge.set(max(values, default=0) if name in _OF_THE_PROCESS else sum(values))
        self._metrics.memory.set(mx.get_active_memory())
        self._metrics.models.set(len(models))
        return generate_latest(self._metrics.registry), CONTENT_TYPE_LATEST

    @cached_property
    def _metrics(self) -> _Metrics:
        """Made when a first request ends, so that none waits for the import."""
        return _Metrics()


def _summary(choices: Sequence[Stats]) -> list[str]:
    total = {name: sum(getattr(stats, name) for stats in choices) for name in (*_COUNTED, "decode_tps")}
    parts = [f"prompt {total['prompt_tokens']:,} ({total['cached_tokens']:,} cached)"]
    if total["generated_tokens"]:
        parts.append(f"first token {choices[0].first_token_seconds:.2f} s")
        parts.append(f"{total['generated_tokens']:,} tokens at {total['decode_tps']:.1f} tokens/s")
    if total["drafted"]:
        parts.append(f"acceptance {total['accepted'] / total['drafted']:.0%} of {total['drafted']:,}")
    return parts
