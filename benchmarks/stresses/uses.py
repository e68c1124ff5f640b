"""Long uses of a real model and of the library."""

import contextlib
import json
import random
import time
from itertools import islice
from pathlib import Path

import edgespec
from benchmarks.stresses import capped
from benchmarks.stresses.reporting import report, require
from edgespec import Conversation, Message
from tests.tiny import SMOL


def chat(folder: Path) -> None:
    """Every seventh turn is cancelled and every eleventh edited. The model and the library reopen every 20."""
    asked: list[str] = []
    answered: list[str] = []
    saved = None
    for start in range(0, 200, 20):
        with edgespec.load(SMOL, bits=8) as session, edgespec.Library() as library:
            began = time.perf_counter()
            live = library.open(saved, session) if saved else library.track(session.chat(temperature=0.7))
            read = 0
            for turn in range(start, start + 20):
                text, settings = f"Tell me fact number {turn}.", {"max_tokens": 16, "seed": turn}
                if turn % 11 == 10:
                    del asked[-1], answered[-1]
                    stream = live.edit(-2, text, **settings)
                else:
                    stream = live.stream(text, **settings)
                with contextlib.closing(stream):
                    chunks = list(islice(stream, 5 if turn % 7 == 6 else None))
                asked.append(text)
                answered.append("".join(chunk.text for chunk in chunks))
                read += chunks[-1].stats.prompt_tokens - chunks[-1].stats.cached_tokens
            saved = library.id_of(live)
            stored = [message.content for message in library.load(saved or 0).messages]
            require(stored[::2] == asked and stored[1::2] == answered, "the stored chat is not what was said")
            report(f"Turns to {start + 20}: {live.context_tokens:,} tokens in view, {read} read", began)


def swaps(folder: Path) -> None:
    for swap in range(10):
        began, bits = time.perf_counter(), (8, 4)[swap % 2]
        with edgespec.load(SMOL, bits=bits, draft=[SMOL, "ngram"]) as session:
            require(bool(session.chat().send("Hello.", max_tokens=16).text), "there is no reply")
        report(f"Swap {swap + 1}, to {bits} bits", began)


def lines(folder: Path) -> None:
    for count in (100, 1000):
        requests = [{"prompt": f"What is {n} plus one?", "seed": n} for n in range(count)]
        (folder / "lines").write_text("\n".join(map(json.dumps, requests)))
        output = capped.command(
            f"{count:,} lines", 0, "generate", "-m", SMOL, "--max-tokens=8", "--input", folder / "lines"
        )
        require([json.loads(line)["seed"] for line in output.splitlines()] == [*range(count)], "a line is out of place")


def library(folder: Path) -> None:
    words = random.Random(0)
    vocabulary = ["".join(words.choices("abcdefghijklmnopqrstuvwxyz", k=6)) for _ in range(5000)]
    for count in (1000, 10_000):
        with edgespec.Library(folder / str(count)) as chats:
            began = time.perf_counter()
            for n in range(count):
                answer = " ".join(words.choices(vocabulary, k=100))
                chats.add(Conversation(messages=(Message("user", f"Question #{n}?"), Message("assistant", answer))))
            report(f"Adding {count:,} chats, one at a time", began)
        began = time.perf_counter()
        with edgespec.Library(folder / str(count)) as chats:
            require(len(chats.chats()) == 100 and len(chats.search("#777?")) == 1, "a chat is not found")
            report("Opening, listing and searching them", began)
            require(len(chats.chats(limit=count + 1)) == count, "a chat is missing")
