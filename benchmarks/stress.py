"""Long and large uses of edgespec, on Linux. Each prints its time and memory, and fails if anything is lost.

    python benchmarks/stress.py [chat] [swaps] [lines] [library] [limits]

Chats and caches go to a temporary folder. It needs GNU time.
"""

import argparse
import contextlib
import json
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import edgespec
from edgespec import Conversation, Message, limits as limit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEMORY_CAP = 6 << 30  # bytes of data, for each command of `limits`


def chat(folder: Path) -> None:
    """Every seventh turn is cancelled and every eleventh edited. The model and the library reopen every 20."""
    asked: list[str] = []
    answered: list[str] = []
    saved = None
    for start in range(0, 200, 20):
        with edgespec.load(MODEL, bits=8) as session, edgespec.Library() as library:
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
            _require(stored[::2] == asked and stored[1::2] == answered, "the stored chat is not what was said")
            _report(f"Turns to {start + 20}: {live.context_tokens:,} tokens in view, {read} read", began)


def swaps(folder: Path) -> None:
    for swap in range(10):
        began, bits = time.perf_counter(), (8, 4)[swap % 2]
        with edgespec.load(MODEL, bits=bits, draft=[MODEL, "ngram"]) as session:
            _require(bool(session.chat().send("Hello.", max_tokens=16).text), "there is no reply")
        _report(f"Swap {swap + 1}, to {bits} bits", began)


def lines(folder: Path) -> None:
    for count in (100, 1000):
        requests = [{"prompt": f"What is {n} plus one?", "seed": n} for n in range(count)]
        (folder / "lines").write_text("\n".join(map(json.dumps, requests)))
        output = _command(f"{count:,} lines", 0, "generate", "-m", MODEL, "--max-tokens=8", "--input", folder / "lines")
        _require(
            [json.loads(line)["seed"] for line in output.splitlines()] == [*range(count)], "a line is out of place"
        )


def library(folder: Path) -> None:
    words = random.Random(0)
    vocabulary = ["".join(words.choices("abcdefghijklmnopqrstuvwxyz", k=6)) for _ in range(5000)]
    for count in (1000, 10_000):
        with edgespec.Library(folder / str(count)) as chats:
            began = time.perf_counter()
            for n in range(count):
                answer = " ".join(words.choices(vocabulary, k=100))
                chats.add(Conversation(messages=(Message("user", f"Question #{n}?"), Message("assistant", answer))))
            _report(f"Adding {count:,} chats, one at a time", began)
        began = time.perf_counter()
        with edgespec.Library(folder / str(count)) as chats:
            _require(len(chats.chats()) == 100 and len(chats.search("#777?")) == 1, "a chat is not found")
            _report("Opening, listing and searching them", began)
            _require(len(chats.chats(limit=count + 1)) == count, "a chat is missing")


def limits(folder: Path) -> None:
    """Each limit at its size and just past it. A prompt at the first two is refused all the same, for its context."""
    generate, text = ("generate", "-m", MODEL, "--raw", "--max-tokens=2"), folder / "text"
    for name, unit, size, fits in (
        ("bytes of prompt", "a b ", limit.PROMPT_BYTES, False),
        ("tokens of prompt", "7", limit.SEQUENCE_TOKENS, False),
        ("tokens of prompt", "7", 8191, True),
    ):
        for extra in (0, 1):
            text.write_text((unit * (size + 1))[: size + extra])
            _command(f"{size + extra:,} {name}", 0 if fits and not extra else 2, *generate, stdin=text)
    for extra in (0, 1):
        count = limit.DRAFT_TOKENS + extra
        _command(f"{count} draft tokens", 2 * extra, *generate, "a a a a", f"--draft-tokens={count}")
        with zipfile.ZipFile(folder / "export.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as export:
            content = b'[{"role": "user", "content": "Hello"}]'.ljust(limit.IMPORT_BYTES + extra)
            export.writestr("conversations.json", content)
        _command(f"{len(content):,} bytes of import", 2 * extra, "state", folder / "export.zip")
    with edgespec.load(MODEL, bits=8) as session:
        began = time.perf_counter()
        live = [session.sequence(f"{n}, ", max_tokens=4) for n in range(limit.LIVE_SEQUENCES)]
        with contextlib.suppress(edgespec.UsageError):
            live.append(session.sequence("one more"))
        _require(len(live) == limit.LIVE_SEQUENCES, "one sequence too many was let in")
        while not all(sequence.finished for sequence in live):
            session.advance(live)
        _report(f"{len(live)} live sequences, and one refused", began)


def _command(name: str, status: int, *arguments: object, stdin: str | Path = os.devnull) -> str:
    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))

    began, command = time.perf_counter(), ["/usr/bin/time", "-qf%M", sys.executable, "-m", "edgespec"]
    with Path(stdin).open("rb") as file:
        result = subprocess.run(
            [*command, *map(str, arguments)], stdin=file, capture_output=True, text=True, preexec_fn=cap
        )
    *said, peak = result.stderr.splitlines()
    _require(result.returncode == status, f"{name} gave status {result.returncode}: {said}")
    print(f"{name}: {time.perf_counter() - began:.3g} s, peak {int(peak) // 1000} MB", *said[-1:] * bool(status))
    return result.stdout


def _report(name: str, began: float) -> None:
    (kilobytes,) = re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())
    print(f"{name}: {time.perf_counter() - began:.3g} s, {int(kilobytes) // 1000} MB", flush=True)


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise SystemExit(f"Failed: {otherwise}.")


def main() -> None:
    parts: dict[str, Callable[[Path], None]] = {part.__name__: part for part in (chat, swaps, lines, library, limits)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=[[], *parts], metavar="PART", help="default: all")
    for name in parser.parse_args().parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["EDGESPEC_HOME"] = folder
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
