"""The scheduler and the prefix cache, on real weights.

python -m benchmarks.scheduler [--release PYTHON] [MEASURE ...]

`--release` is a Python in which an earlier edgespec is installed. The measures `sooner` and `chat` need it: both sides
then run in turn, each in a process of its own.
"""

import argparse
import asyncio
import contextlib
import inspect
import json
import multiprocessing
import random
import resource
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from collections.abc import Callable, Iterator
from itertools import cycle, pairwise
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from huggingface_hub import snapshot_download

import edgespec

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))
SOURCE = inspect.getsource(textwrap)  # real text that every Python has
QUESTIONS = [f"In one sentence, what happens to a line of {width} characters?" for width in range(50, 100)]
_TASKS = cycle(
    [
        "Write a Python function that merges two sorted lists.",
        "Explain why the tides change twice a day.",
        "A train covers 150 km in 100 minutes. How fast is it? Show the steps.",
        "Draft a polite note asking a neighbour to trim a hedge.",
        "Give an SQL query that counts each customer's orders, and explain it.",
        "Describe a market square on a rainy morning.",
        "List five ways to save energy at home.",
        "How does a hash table handle collisions?",
        "Tell a short story about a lost key.",
    ]
)


def text_of(session: edgespec.Session, tokens: int, start: int = 0) -> str:
    return session.decode(session.encode(SOURCE)[start : start + tokens])


def shared(options: argparse.Namespace) -> None:
    """50 requests under one system prompt of 1,000 tokens, on each kind of cache."""
    with tempfile.TemporaryDirectory() as folder:
        for kind, model in _each_kind_of_cache(Path(folder)):
            with edgespec.load(model, bits=8, draft="ngram") as session:
                asked = {"system": text_of(session, 1000), "max_tokens": 8, "temperature": 0.7, "seed": 1}
                replies = list(session.generate(QUESTIONS, **asked))
            with edgespec.load(model, bits=8, draft="none", prefix_cache_bytes=0) as session:
                checked = range(0, len(QUESTIONS), options.check_every)
                same = sum(next(session.generate([QUESTIONS[i]], **asked)).tokens == replies[i].tokens for i in checked)
            least = min(reply.stats.cached_tokens / reply.stats.prompt_tokens for reply in replies[1:])
            print(f"{kind}: at least {least:.1%} cached; {same} of {len(checked)} have the tokens that they get alone")


def sooner(options: argparse.Namespace) -> None:
    """The seconds that those 50 requests take."""
    _in_turn(options.release, "Seconds for 50 requests", "batch_seconds", SMALL, "ngram", turns=1)


def chat(options: argparse.Namespace) -> None:
    """One chat's speed. The small model shows the cost of Python most."""
    for model, draft, turns in ((SMALL, "none", 201), (LARGE, "auto", 63)):
        _in_turn(options.release, f"Tokens/s of {model}, draft {draft}", "chat_rate", model, draft, turns=turns)


def gap(options: argparse.Namespace) -> None:
    """The longest wait of a streaming reply while a prompt of 2,000 tokens is read."""
    with edgespec.load(LARGE, bits=8) as session:
        stream = session.chat().stream("Tell a long story about a fox.", min_tokens=2000)
        next(chunk for chunk in stream if chunk.stats.generated_tokens > 8)
        job, times = session.submit(text_of(session, 2000), max_tokens=1), [time.perf_counter()]
        while len(times) < 2 or session.activity.running + session.activity.waiting:
            next(stream)
            times.append(time.perf_counter())
        stats, longest = job.result().stats, max(later - earlier for earlier, later in pairwise(times))
    print(f"{stats.prompt_tokens:,} tokens read in {stats.first_token_seconds:.1f} s, while the other reply gained")
    print(f"{len(times) - 1} tokens, with a longest gap of {longest:.2f} s")


def memory(options: argparse.Namespace) -> None:
    """1,000 mixed requests, eight at a time, under a prefix cache of 100 MB."""
    choice = random.Random(0)
    with edgespec.load(SMALL, bits=8, draft="ngram", prefix_cache_bytes=10**8) as session:
        systems = [text_of(session, 20 + 10 * index, 100 * index) for index in range(12)]
        for done in range(8, 1001, 8):
            jobs = [session.submit(**_any_request(choice, systems)) for _ in range(8)]
            next(jobs[0])
            choice.choice(jobs).cancel()
            for job in jobs:
                job.result()
            if done % 200 == 0:
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
                held, kept = session.memory_bytes / 1e6, session.activity.prefix_cache_bytes / 1e6
                print(
                    f"{done}: {held:.0f} MB of arrays, {kept:.0f} MB of prefixes, a peak of {peak:.0f} MB", flush=True
                )


def capped(options: argparse.Namespace) -> None:
    """32 long replies, in a process whose data the kernel caps well below what they need together."""
    child = multiprocessing.get_context("spawn").Process(target=_long_replies_under_a_cap)
    child.start()
    child.join()


def _long_replies_under_a_cap(tokens: int = 2000, allowance: int = 1100 * 2**20) -> None:
    process, seen = psutil.Process(), []
    requests = [{"prompt": f"Tell a long story about {number} sailors.", "seed": number} for number in range(32)]
    settings = {"temperature": 1.0, "min_tokens": tokens, "max_tokens": tokens}
    with edgespec.load(SMALL, bits=8, draft="ngram") as session:
        alone = session.submit(requests[-1], **settings).result()  # which also starts every thread
        cap = process.memory_info().data + allowance
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    async def read(job: edgespec.Job) -> edgespec.Reply:
        async for chunk in job:
            if chunk.stats.generated_tokens % 16 == 0:
                seen.append((session.activity, process.memory_info().rss))
        return job.result()

    async def read_all() -> list[edgespec.Reply]:
        return await asyncio.gather(*(read(session.submit(request, **settings)) for request in requests))

    with edgespec.load(SMALL, bits=8, draft="ngram") as session:
        began, resident, before = time.perf_counter(), process.memory_info().rss, session.activity
        replies = asyncio.run(read_all())
    counted = max(activity.used_bytes for activity, _ in seen) - before.used_bytes
    gained = max(rss for _, rss in seen) - resident
    print(
        f"{sum(len(reply.tokens) == tokens for reply in replies)} replies of {tokens} tokens in "
        f"{time.perf_counter() - began:.0f} s, with up to {max(activity.paused for activity, _ in seen)} paused. "
        f"The last has {'the same' if replies[-1].tokens == alone.tokens else 'OTHER'} tokens as alone.\n"
        f"Of {(before.budget_bytes - before.used_bytes) / 1e6:.0f} MB for caches, {counted / 1e6:.0f} MB were counted, "
        f"and the process gained {gained / 1e6:.0f} MB: {counted / gained:.3f}"
    )


def _any_request(choice: random.Random, systems: list[str]) -> dict[str, Any]:
    extras = choice.choice([{}, {"temperature": 1}, {"repetition_penalty": 1.2}, {"logprobs": 2}, {"stop": "."}])
    question = f"Say something about {choice.randrange(10**6)}."
    return {"request": question, "system": choice.choice(systems), "max_tokens": choice.randint(1, 8), **extras}


def _each_kind_of_cache(folder: Path) -> Iterator[tuple[str, str | Path]]:
    from tests.tiny import make_model

    source = Path(snapshot_download(SMALL, allow_patterns=["*.json", "*.safetensors"]))
    yield "Full attention", SMALL
    config = json.loads((source / "config.json").read_text())
    layers = ["sliding_attention", "full_attention"] * (config["num_hidden_layers"] // 2)
    windowed, recurrent = folder / "windowed", folder / "recurrent"
    windowed.mkdir()
    (windowed / "model.safetensors").symlink_to(source / "model.safetensors")
    (windowed / "config.json").write_text(json.dumps(config | {"layer_types": layers, "sliding_window": 256}))
    make_model(recurrent, "qwen3_5", vocab_size=config["vocab_size"], eos_token_id=config["eos_token_id"])
    for model in (windowed, recurrent):
        for file in source.glob("tokenizer*.json"):
            (model / file.name).write_bytes(file.read_bytes())
    yield "The same weights, with a window of 256 in every other layer", windowed
    yield "Gated delta, with small random weights", recurrent


def batch_seconds(session: edgespec.Session) -> float:
    began = time.perf_counter()
    list(session.generate(QUESTIONS, system=text_of(session, 1000), max_tokens=8))
    return time.perf_counter() - began


def chat_rate(session: edgespec.Session) -> float:
    """The prompts repeat, so each run has a scope of its own, in which n-grams know no earlier reply."""
    with session.chat() as chat:
        chat.scope = uuid.uuid4().hex
        return chat.send(next(_TASKS), max_tokens=48).stats.decode_tps


def _in_turn(release: str, label: str, figure: str, model: str, draft: str, turns: int) -> None:
    with _side(sys.executable, figure, model, draft) as ours, _side(release, figure, model, draft) as theirs:
        pairs = [(theirs(), ours())[::-1] if turn % 2 else (ours(), theirs()) for turn in range(turns)]
    new, old = map(median, zip(*pairs, strict=True))
    print(
        f"{label}: {new:.3g} against the release's {old:.3g}, ratio {median(a / b for a, b in pairs):.3f}", flush=True
    )


@contextlib.contextmanager
def _side(python: str, *arguments: str) -> Iterator[Callable[[], float]]:
    """A process that has loaded a model, and measures one figure whenever it is asked."""
    command = [python, __file__, "--side", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        assert process.stdin and process.stdout
        process.stdout.readline()

        def measure() -> float:
            print(file=process.stdin)
            return float(process.stdout.readline())

        yield measure


def _be_side(figure: str, model: str, draft: str) -> None:
    with edgespec.load(model, bits=8, draft=draft) as session:
        print("ready", flush=True)
        for _ in sys.stdin:
            print({"batch_seconds": batch_seconds, "chat_rate": chat_rate}[figure](session), flush=True)


def main() -> None:
    measures = {measure.__name__: measure for measure in (shared, sooner, chat, gap, memory, capped)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"any of {', '.join(measures)}; default: all")
    parser.add_argument("--release", metavar="PYTHON")
    parser.add_argument("--check-every", type=int, default=1, metavar="N", help="run only every Nth request alone too")
    parser.add_argument("--side", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        _be_side(*options.side)
        return
    if unknown := set(options.measures) - set(measures):
        parser.error(f"there is no measure called {unknown.pop()}")
    for name in options.measures or measures:
        if name in ("sooner", "chat") and not options.release:
            print(f"{name}: skipped, since it needs --release")
        else:
            measures[name](options)


if __name__ == "__main__":
    main()
