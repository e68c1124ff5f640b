"""Each limit at its size, which must work, and one past it, which must be refused by name."""

import json
import math
import threading
import time
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from PIL import Image

import edgespec
from benchmarks.stresses import capped
from benchmarks.stresses.reporting import megabytes, require
from benchmarks.stresses.requests import make_seeing_agent, picture_part
from benchmarks.stresses.serving import post
from edgespec import limits
from tests.chat.dialects import write_dialect
from tests.seeing import drawing, saved
from tests.tiny import SMOL, make_model


def commands(folder: Path) -> None:
    """A prompt at the first two limits is refused all the same, for the model's context."""
    generate, text = ("generate", "-m", SMOL, "--raw", "--max-tokens=2"), folder / "text"
    for name, unit, size, fits in (
        ("bytes of prompt", "a b ", limits.PROMPT_BYTES, False),
        ("tokens of prompt", "7", limits.SEQUENCE_TOKENS, False),
        ("tokens of prompt", "7", 8191, True),
    ):
        for extra in (0, 1):
            text.write_text((unit * (size + 1))[: size + extra])
            capped.command(f"{size + extra:,} {name}", 0 if fits and not extra else 2, *generate, stdin=text)
    for extra in (0, 1):
        count = limits.DRAFT_TOKENS + extra
        capped.command(f"{count} draft tokens", 2 * extra, *generate, "a a a a", f"--draft-tokens={count}")
        with zipfile.ZipFile(folder / "export.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as export:
            content = b'[{"role": "user", "content": "Hello"}]'.ljust(limits.IMPORT_BYTES + extra)
            export.writestr("conversations.json", content)
        capped.command(f"{len(content):,} bytes of import", 2 * extra, "state", folder / "export.zip")


def requests(folder: Path) -> None:
    for limit in (_sequences, _pictures, _schemas, _tools, _bodies):
        capped.call(limit, folder)


def _sequences(folder: Path) -> None:
    model = make_model(folder / "long", max_position_embeddings=2 * limits.SEQUENCE_TOKENS)

    def live(count: int) -> None:
        with ExitStack() as stack:
            sequences = [stack.enter_context(session.sequence(f"{n}, ", max_tokens=4)) for n in range(count)]
            while not all(sequence.finished for sequence in sequences):
                session.advance(sequences)

    def waiting(count: int) -> None:
        submitted = threading.Event()
        worker.call(submitted.wait)  # so that none starts meanwhile
        try:
            jobs = [session.submit(f"{n}, ", raw=True, max_tokens=1) for n in range(count)]
        finally:
            submitted.set()
        require(all(job.result().tokens for job in jobs), "a request got no reply")

    with edgespec.load(model) as session:
        _try("live sequences", limits.LIVE_SEQUENCES, live)
        # One token is the reply's. The prompt is not read, which would take hours.
        _try("tokens in a sequence", limits.SEQUENCE_TOKENS, lambda count: session.sequence("7" * (count - 1)).close())
    with edgespec.Worker() as worker:
        session = worker.call(edgespec.load, model).result()
        _try("waiting requests", limits.WAITING_REQUESTS, waiting)


def _pictures(folder: Path) -> None:
    def show(pictures: list[bytes]) -> None:
        content = [*map(picture_part, pictures), {"type": "text", "text": "What is this?"}]
        next(session.generate([{"messages": [{"role": "user", "content": content}]}], max_tokens=2))

    def show_large(pixels: int) -> None:
        size = 10_000, math.ceil(pixels / 10_000)
        show([saved(Image.new("RGB", size, colour), compress_level=1) for colour in ("red", "green", "blue", "teal")])

    with edgespec.load(make_seeing_agent(folder / "seeing", "gemma3")) as session:
        _try("pictures", limits.PICTURES, lambda count: show([saved(drawing(n)) for n in range(count)]))
        _try("pixels, in each of four pictures", limits.PICTURE_PIXELS, show_large)
        _try(
            "bytes of picture",
            limits.PICTURE_BYTES,
            lambda count: session.chat().send("What?", images=[saved(drawing()).ljust(count, b"\0")], max_tokens=2),
        )


def _schemas(folder: Path) -> None:
    def answer(size: int) -> None:
        """Half of the schema is choices, and the rest is its description."""
        schema = {"enum": [f"choice {n:05}" for n in range(size // 32)], "description": ""}
        schema["description"] = "a" * (size - len(json.dumps(schema)))
        reply = next(session.generate(["Choose."], schema=schema, max_tokens=30))
        require(json.loads(reply.text) in schema["enum"], f"{reply.text} is not one of the choices")

    with edgespec.load(make_model(folder / "plain")) as session:
        _try("bytes of schema", limits.SCHEMA_BYTES, answer)


def _tools(folder: Path) -> None:
    def call(count: int) -> None:
        tools = [{"name": f"f{n}", "parameters": {"properties": {"on": {"type": "boolean"}}}} for n in range(count)]
        request = {"prompt": "Choose.", "tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        require(next(session.generate([request], think=False, max_tokens=200)).tool_calls, "no tool was called")

    model = write_dialect(folder / "tools", "tagged", "gemma3")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2**17}))
    with edgespec.load(model) as session:
        _try("tools", limits.TOOLS, call)


def _bodies(folder: Path) -> None:
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}

    def send(data: bytes) -> None:
        status, text = post(server, data)
        if status in (400, 413):
            raise edgespec.InputError(json.loads(text)["error"]["message"])
        require(status == 200, f"the server answered {status}: {text}")

    with edgespec.Worker() as worker:
        session = worker.call(edgespec.load, make_model(folder / "plain")).result()
        with edgespec.Server(session, port=0).start(worker) as server:
            _try("bytes of request body", limits.PROMPT_BYTES, lambda size: send(json.dumps(body).encode().ljust(size)))
            _try("choices", limits.LIVE_SEQUENCES, lambda count: send(json.dumps(body | {"n": count}).encode()))


def _try(name: str, limit: int, use: Callable[[int], object]) -> None:
    spellings = str(limit), f"{limit:,}", f"{limit >> 20} MiB", f"{limit // 10**6} megapixels"
    for size in (limit, limit + 1):
        began, refusal = time.perf_counter(), ""
        try:
            use(size)
        except edgespec.EdgespecError as error:
            refusal = str(error)
        print(
            f"{size:,} {name}: {time.perf_counter() - began:.3g} s, peak {megabytes('VmHWM')} MB", refusal, flush=True
        )
        if size == limit:
            require(not refusal, "that is within the limit")
        else:
            require(any(each in refusal for each in spellings), "that was not refused by the limit's name")
