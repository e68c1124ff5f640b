"""How long the app's window stalls, and how soon a reply begins with a file that was attached beforehand.

    python -m benchmarks.app [stream] [attach] [long]

It needs a display, such as Xvfb's, or QT_QPA_PLATFORM=offscreen. Each run is a new process, and the chats go to a
temporary library.
"""

import argparse
import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from PySide6.QtCore import QEventLoop, Qt, QTimer

import edgespec
from app.main import Application
from app.model_host import LoadedModel, ModelChoice, ModelHost, Request, Update
from app.ui.formulas import stop_typesetting
from app.ui.window import Window
from app.unsent import Unsent
from app.workspace import Workspace
from edgespec import Attachment, Chunk, Conversation, Message, Settings, Stats

PROMPT = "Write a Python class for a least-recently-used cache, with type hints and docstrings."
CODE = "def mean(values: list[float]) -> float:\n    return sum(values) / len(values)  # not empty\n\n"
PROSE = "The **mean** is the `sum` over the *count*, which suits most data that has no far outliers. " * 3
MIXED = (
    f"## Means\n\n{PROSE}\n\n- one item\n- another\n\n```python\n{CODE * 3}```\n\n| a | b |\n| - | - |\n| 1 | 2 |\n\n"
)
# Each is numbered, so that none comes from the cache of typeset formulas.
FORMULAS = "With $x_{N}^2$ and $y = N$:\n\n$$\n\\int_0^{N} \\frac{t^2 + 1}{\\sqrt{t + N}}\\,dt\n$$\n\n"
REPLIES = {
    "mixed": MIXED * 50,
    "code": "```python\n" + CODE * 400,
    "one-paragraph": PROSE * 120,
    "formulas": "".join(FORMULAS.replace("N", str(number)) for number in range(400)),
}
REPLY_BYTES, CHUNKS_A_SECOND, EARLIER_MESSAGES = 30_000, 200, 200
DOCUMENT, FILE_TOKENS, SECONDS_BEFORE = Path(__file__).parent.parent / "docs" / "architecture.md", 2000, 60
LONG_BYTES = 10**7
QUESTION = "What does a scheduler do when memory runs short?"


def stream(window: Window, options: argparse.Namespace) -> float:
    """The longest gap between turns of the event loop, while a scripted reply stands in for a model's."""
    text, workspace = REPLIES[options.reply][:REPLY_BYTES], window.workspace

    def reply(host: ModelHost, chat_id: int, shown: Conversation, request: Any, cancel: Any, report: Any, _: Any):
        began, earlier = time.perf_counter(), (*shown.messages, Message("user", request.text))
        for count, end in enumerate(range(0, len(text), options.chunk_size), 1):
            time.sleep(max(began + count / CHUNKS_A_SECOND - time.perf_counter(), 0))
            stats = Stats(prompt_tokens=1, generated_tokens=count, drafted=count, accepted=count // 2)
            conversation = replace(shown, messages=(*earlier, Message("assistant", text[:end])))
            report(Update(chat_id, conversation, Chunk(token=1, seconds=time.perf_counter() - began, stats=stats)))
            yield None

    ModelHost.reply = reply
    window.start([])
    workspace.chats.add(
        Conversation(messages=(Message("user", PROMPT), Message("assistant", MIXED)) * (EARLIER_MESSAGES // 2))
    )
    window.show_chat(workspace.chat.id)
    session: Any = SimpleNamespace(context_length=8192, memory_bytes=0, sees=False, encode=str.split)
    workspace.loader.loaded = LoadedModel(ModelChoice("scripted"), session, Settings())
    _wait(lambda: workspace.loader.catalogue)
    gc.freeze()  # as loading a model does
    turns = []
    pulse = QTimer(interval=2, timerType=Qt.TimerType.PreciseTimer)
    pulse.timeout.connect(lambda: turns.append(time.perf_counter()))
    pulse.start()
    _wait(lambda: turns)
    workspace.chat.unsent = Unsent(PROMPT)
    workspace.send()
    _wait(lambda: not workspace.job)
    assert len(workspace.messages) == EARLIER_MESSAGES + 2, "The scripted reply did not arrive."
    return max(after - before for before, after in pairwise(turns))


def attach(window: Window, options: argparse.Namespace) -> list[Any]:
    """The seconds that reading a file takes; then pairs of waits from Send to the first token, without it and with it.

    The minute before Send is cut short once all is read, and later chats find the file in the prefix cache. The
    question is pasted, and sent at once in the first list of pairs, and after a pause in the second.
    """
    workspace, composer = window.workspace, window.page.composer
    window.start([])
    workspace.load(ModelChoice(options.model, bits=options.bits))
    _wait(lambda: not workspace.loader.loading)
    session = workspace.loader.loaded.session
    file = Attachment(DOCUMENT.name, session.decode(session.encode(DOCUMENT.read_text(encoding="utf-8"))[:FILE_TOKENS]))
    arrivals: list[float] = []
    workspace.streamed.connect(lambda: workspace.chat.stats.generated_tokens and arrivals.append(time.perf_counter()))

    readings: list[float] = []

    def ask(file: Attachment | None, pause: bool) -> float:
        window.show_chat(None)
        workspace.configure(None, Settings(temperature=0, max_tokens=4))
        attached = time.perf_counter()
        if file:
            composer.attach(file)
        _wait(lambda: workspace.ahead.is_done or time.perf_counter() > attached + SECONDS_BEFORE)
        readings.append(time.perf_counter() - attached)
        composer.editor.insertPlainText(f"{len(readings)}. {QUESTION}")  # so that it is not cached
        if pause:
            _wait(lambda: workspace.ahead.is_done or time.perf_counter() > attached + SECONDS_BEFORE)
        arrivals.clear()
        sent = time.perf_counter()
        composer.submitted.emit()
        _wait(lambda: not workspace.job)
        return arrivals[0] - sent

    ask(None, pause=False)  # to warm up
    modes = [[[ask(None, pause), ask(file, pause)] for _ in range(options.runs)] for pause in (False, True)]
    return [max(readings), *modes]


def long(window: Window, options: argparse.Namespace) -> dict[str, float]:
    """The longest gap between turns of the event loop, in each step of working with a file of 10 MB."""
    workspace, composer, text = window.workspace, window.page.composer, DOCUMENT.read_text(encoding="utf-8")
    file = Attachment(DOCUMENT.name, text * (LONG_BYTES // len(text)))
    window.start([])
    workspace.load(ModelChoice(options.model, draft="ngram"))
    _wait(lambda: not workspace.loader.loading)
    workspace.configure(None, Settings(temperature=0, max_tokens=8))
    turns, gaps = [], dict[str, float]()
    pulse = QTimer(interval=2, timerType=Qt.TimerType.PreciseTimer)
    pulse.timeout.connect(lambda: turns.append(time.perf_counter()))
    pulse.start()

    def step(name: str, action: Callable[[], object], seconds: float = 1) -> None:
        turns[:] = [began := time.perf_counter()]
        action()
        _wait(lambda: time.perf_counter() > began + seconds and (name == "read all" or not workspace.job))
        gaps[name] = max(gaps.get(name, 0), *(after - before for before, after in pairwise(turns)))

    step("attach", partial(composer.attach, file), 3)
    for word in QUESTION.split():
        step("type", partial(composer.editor.insertPlainText, word + " "), 0.7)
    step("send", composer.submitted.emit)
    step("read all", partial(window.ask, Request("regenerate", whole=True)), 3)
    step("stop", workspace.stop)
    chat_id = workspace.chat.id
    step("leave", partial(window.show_chat, None))
    step("reopen", partial(window.show_chat, chat_id))
    return gaps


def _wait(condition: Callable[[], object]) -> None:
    loop, poll = QEventLoop(), QTimer(interval=100)
    poll.timeout.connect(lambda: condition() and loop.quit())
    poll.start()
    loop.exec()


def _measure(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        edgespec.Library = partial(edgespec.Library, folder)
        edgespec.set_default_model = lambda model: None
        application, workspace = Application(), Workspace()
        measure = {"stream": stream, "attach": attach, "long": long}[options.measure]
        print(json.dumps(measure(Window(workspace), options)))
        workspace.close()
        stop_typesetting()
        application.shutdown()


def _output(*arguments: str) -> Any:
    command = [sys.executable, "-m", *arguments]
    return json.loads(subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["stream", "attach", "long"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--bits", type=int, default=8, help="of the model that a file is attached for")
    parser.add_argument("--runs", type=int, default=21, help="pairs of messages, with a file and without")
    parser.add_argument("--chunk-size", type=int, default=4, help="characters in each scripted chunk")
    parser.add_argument("--replies", nargs="+", choices=REPLIES, default=list(REPLIES), help="those to stream")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    parser.add_argument("--reply", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return _measure(options)
    measured = partial(_output, "benchmarks.app", *sys.argv[1:], "--measure")

    if "stream" in options.parts:
        for name in options.replies:
            gap = measured("stream", "--reply", name)
            print(f"Longest stall, {name} reply: {gap * 1000:.0f} ms", flush=True)
    if "attach" in options.parts:
        reading, *modes = measured("attach")
        print(f"A file of about {FILE_TOKENS:,} tokens was read in {reading:.0f} s")
        for name, pairs in zip(("at once", "after a pause"), modes, strict=True):
            without, with_file = (statistics.median(waits) * 1000 for waits in zip(*pairs, strict=True))
            ratios = sorted(slower / faster for faster, slower in pairs)
            print(
                f"Sent {name}: first token after {without:.0f} ms, with the file {with_file:.0f} ms: "
                f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            )
    if "long" in options.parts:
        for name, gap in measured("long").items():
            print(f"Longest stall with a long file, {name}: {gap * 1000:.0f} ms")
    return None


if __name__ == "__main__":
    main()
