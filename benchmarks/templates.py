"""Puts a folder of chat templates through what a chat asks of them, with no model.

    python benchmarks/templates.py llama.cpp/models/templates

Each template gets a byte vocabulary, with the marks that it writes as added tokens.
"""

import json
import logging
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from tokenizers import Tokenizer as Vocabulary, decoders, models, pre_tokenizers

from edgespec import InputError, Message, Settings
from edgespec.chat.template.rendering import Framing, Renderer
from edgespec.chat.template.traits import PLAIN, traits_of
from edgespec.chat.tools.definitions import ToolChoice, definitions
from edgespec.chat.tools.grammar import call_grammar
from edgespec.models.tokenizer import Tokenizer
from edgespec.session.output.parser import ReplyParser
from edgespec.session.output.tool_calls import tool_call

MARK = re.compile(r"<[|｜][^<>\s]{1,40}>|<[^<>\s]{1,40}[|｜]>|</?think>|</?tool_call>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}, "required": ["city"]}
TOOLS = definitions([{"name": "weather", "description": "Tells the weather.", "parameters": CITY}])
ASK = Message("user", "Is it wet?")
CALLED = Message("assistant", "", tool_calls=(tool_call("call_1", "weather", '{"city": "Oslo"}'),))
RESULT = Message("tool", "Sleet.", tool_call_id="call_1")


def tokenizer_for(template: str, folder: Path) -> Tokenizer:
    vocabulary = Vocabulary(models.BPE({byte: id for id, byte in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    vocabulary.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary.decoder = decoders.ByteLevel()
    vocabulary.add_special_tokens(["<s>", "</s>", *sorted(set(MARK.findall(template)))])
    vocabulary.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    (folder / "config.json").write_text("{}")
    return Tokenizer(folder)


def prompt(tokenizer: Tokenizer, *messages: Message, reply: bool = True, **framing: object) -> str:
    renderer = Renderer(tokenizer, Framing(**framing))
    return renderer.text(renderer.arrange(messages), reply=reply)


def in_order(text: str, *parts: str) -> bool:
    return bool(re.search(".*".join(map(re.escape, parts)), text, re.DOTALL))


def two_turns(tokenizer: Tokenizer) -> str | None:
    text = prompt(tokenizer, ASK, Message("assistant", "Very."), Message("user", "And now?"), system="Be brief.")
    return "whole" if "Be brief." in text and in_order(text, ASK.content, "Very.", "And now?") else None


def thinking(tokenizer: Tokenizer) -> str | None:
    on, off = (prompt(tokenizer, ASK, think=think) for think in (True, False))
    renderer = Renderer(tokenizer, Framing())
    if not (renderer.traits.syntax.thinking or renderer.traits.has_switch):
        return "does not think"
    return "switches" if on != off and not renderer.opens_thinking(off) else None


def written_call(tokenizer: Tokenizer) -> str:
    """A call as the next prompt holds it, which is how the model is taught to write one."""
    text = prompt(tokenizer, ASK, CALLED, RESULT, tools=TOOLS)
    format = traits_of(tokenizer).tools.format
    turn = text[: text.index(RESULT.content)].rpartition(ASK.content)[2]
    turn = turn[turn.index(format.opening or " to=") :]
    if format.opening and format.closing:
        return turn[: turn.index(format.closing) + len(format.closing)]
    return turn[: max(turn.rfind('"}'), turn.rfind("}}"), turn.rfind("}]")) + 2]


def tool_round_trip(tokenizer: Tokenizer) -> str | None:
    """The call is parsed back one character at a time, and the chat goes on after it."""
    text = prompt(tokenizer, ASK, CALLED, RESULT, Message("assistant", "Yes."), ASK, tools=TOOLS)
    parser = ReplyParser(Renderer(tokenizer, Framing(tools=TOOLS)).syntax(ToolChoice()))
    parts = [*map(parser.add, written_call(tokenizer)), parser.finish(whole=True)]
    found = [call["function"] for part in parts for call in part.tool_calls]
    if found != [CALLED.tool_calls[0]["function"]] or "Tells the weather." not in text:
        return None
    return "plain prompt" if traits_of(tokenizer).tools is PLAIN else "own format"


def grammar(tokenizer: Tokenizer) -> str | None:
    """Each tool_choice takes or refuses the call, and a call with a misspelt argument."""
    vocabulary = from_tokenizer(tokenizer.pretrained, eos_token=sorted(tokenizer.end_tokens))

    def takes(mode: str, text: str) -> bool:
        if not (source := call_grammar(tokenizer, traits_of(tokenizer), TOOLS, ToolChoice(mode), Settings())):
            return True
        matcher = LLMatcher(vocabulary, source, log_level=0)
        return matcher.consume_tokens(tokenizer.encode(text)) and matcher.is_accepting()

    call = written_call(tokenizer)
    if not (takes("auto", call) and takes("required", call)) or takes("required", "Hello"):
        return None
    misspelt = takes("auto", call.replace("city", "town"))
    return "not for none" if takes("none", call) else "name only" if misspelt else "arguments too"


def forgery(tokenizer: Tokenizer) -> str | None:
    def controls(text: str) -> list[int]:
        return [id for id in tokenizer.encode_escaped(prompt(tokenizer, Message("user", text))) if id >= 256]

    return "stays text" if controls(" ".join(tokenizer.added)) == controls("Hello") else None


def main(folder: Path) -> None:
    logging.disable()
    checks: list[Callable[[Tokenizer], str | None]] = [two_turns, thinking, tool_round_trip, grammar, forgery]
    counts: Counter[tuple[str, str]] = Counter()
    for file in sorted(folder.glob("*.jinja")):
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer = tokenizer_for(file.read_text(), Path(scratch))
        outcomes = []
        for check in checks:
            try:
                outcomes.append(check(tokenizer) or "FAILED")
            except InputError:
                outcomes.append("refused")
            counts[check.__name__, outcomes[-1]] += 1
        print(f"{file.stem:50}", *(f"{outcome:15}" for outcome in outcomes))
    for (check_name, outcome), count in sorted(counts.items()):
        print(f"{check_name:16} {outcome:15} {count}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
