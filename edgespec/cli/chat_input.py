"""What the user types into the terminal chat, one message at a time."""

import sys
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from edgespec import limits
from edgespec.chat.documents.text_files import decode_text, read_at_most, too_big
from edgespec.cli import terminal


def messages(commands: Iterable[str]) -> Iterator[str]:
    return _typed(commands) if sys.stdin.isatty() else _piped()


def _typed(commands: Iterable[str]) -> Iterator[str]:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.char_before_cursor == "\\" and buffer.cursor_position:
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    editor: PromptSession[str] = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation="  ",
        key_bindings=keys,
        completer=WordCompleter([f"/{name}" for name in commands], sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        enable_open_in_editor=True,
        output=create_output(always_prefer_tty=True),
    )
    while True:
        try:
            text = editor.prompt()
        except KeyboardInterrupt:
            if not editor.default_buffer.text:
                terminal.say("Ctrl-D or /quit leaves.", dim=True)
        except EOFError:
            return
        else:
            yield text


def _piped() -> Iterator[str]:
    """A line at a time, so that a script can wait for each reply."""
    held = ""
    while data := sys.stdin.buffer.readline(limits.PROMPT_BYTES + 1):
        if len(data) > limits.PROMPT_BYTES:
            raise too_big("A line of standard input", limits.PROMPT_BYTES)
        if b"\0" in data or data.startswith(
            (BOM_UTF16_LE, BOM_UTF16_BE)
        ):  # UTF-16 or UTF-32, whose lines do not end at that byte
            data += read_at_most(sys.stdin.buffer, limits.PROMPT_BYTES, "Standard input")
        for line in decode_text(data, "Standard input").removesuffix("\n").split("\n"):
            if line.endswith("\\"):
                held += line[:-1] + "\n"
            else:
                yield held + line
                held = ""
    yield held
