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
            if chunk.reading:
                terminal.status(str(chunk.reading))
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


def show_sources(excerpts: "edgespec.Excerpts | None", *, passages: str, whole: str) -> None:
    """Say what a reply had of long files. `passages` prints that, and `whole` has them read in parts."""
    if not excerpts:
        return
    lines = [excerpts.notice]
    for file in dict.fromkeys(passage.file for passage in excerpts.passages):
        places = dict.fromkeys(passage.place for passage in excerpts.passages if passage.file == file)
        lines.append(f"  {file}: {'; '.join(places)}")
    if excerpts.passages:
        lines.append(f"{passages} prints them." + ("" if excerpts.whole else f" {whole} reads all of it, in parts."))
    terminal.remark("\n".join(lines), dim=True)


def show_passages(excerpts: "edgespec.Excerpts") -> None:
    for passage in excerpts.passages:
        terminal.say(passage.source, dim=True)
        terminal.say(passage.text + "\n")
