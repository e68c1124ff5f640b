"""Shows a reply as it streams."""

from collections.abc import Generator
from contextlib import closing

import edgespec
from edgespec.cli import terminal
from edgespec.session.output.tool_calls import call_text


def show_reply(chunks: Generator["edgespec.Chunk", None, None], *, streamed: bool = True) -> "edgespec.Reply":
    """Run a stream to its end. If the output fails, the stream is closed, which keeps what it has said."""
    has_text = False
    with closing(chunks):
        for chunk in chunks:
            if chunk.prompt_read < chunk.stats.prompt_tokens and chunk.token is None:
                terminal.status(f"Reading the prompt: {chunk.prompt_read:,} of {chunk.stats.prompt_tokens:,} tokens")
            if streamed:
                terminal.write_aside(chunk.thinking)
                terminal.write(chunk.text)
                has_text = has_text or bool(chunk.text)
                for call in chunk.tool_calls:
                    terminal.write(("\n" if has_text else "") + call_text(call))
                    has_text = True
    terminal.status("")
    if streamed:
        terminal.write("\n")
    assert chunk.reply is not None
    return chunk.reply
