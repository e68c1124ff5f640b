"""Puts a folder of chat templates through what a chat asks of them, with no model.

    python -m benchmarks.templates llama.cpp/models/templates

Each template gets a byte vocabulary, with the marks that it writes as added tokens. Last, every text that the other
checks rendered is compared with Transformers' own, as text and as ids.
"""

import logging
import random
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

from transformers import AutoTokenizer

from edgespec import InputError, Message
from edgespec.chat.template.efforts import EFFORTS
from edgespec.chat.template.thinking import opens_thinking
from edgespec.chat.template.traits import PLAIN
from edgespec.models.tokenizing.jinja import render_chat
from tests.chat.round_trip import NESTED, ODD_CONVERSATIONS, Family
from tests.models.twins import both_renderings

ASK = Message("user", "Is it wet?")
RANDOM_TURNS = 40


def two_turns(family: Family) -> str | None:
    text = family.prompt(ASK, Message("assistant", "Very."), Message("user", "And now?"), system="Be brief.")
    return "whole" if "Be brief." in text and re.search(r"(?s)Is it wet\?.*Very\..*And now\?", text) else None


def odd_turns(family: Family) -> str | None:
    """Conversations that clients send, with tools and without."""
    for messages in ODD_CONVERSATIONS.values():
        for tools in ((), NESTED[0]):
            text = family.prompt(*messages, system="Rules.", tools=tools)
            # Several templates leave out what is said beside a call.
            if any(message.content not in text for message in messages if not message.tool_calls):
                return None
    return "whole"


def thinking(family: Family) -> str | None:
    on, off = (family.prompt(ASK, think=think) for think in (True, False))
    if not (family.traits.syntax.thinking or family.traits.has_switch):
        return "does not think"
    return "switches" if on != off and not opens_thinking(family.config(), off) else None


def efforts(family: Family) -> str | None:
    """Each renders, and a thought that the prompt opens is taken for one."""
    prompts = set()
    for effort in EFFORTS:
        arguments, think = {"reasoning_effort": effort}, effort != "none"
        prompt = family.prompt(ASK, think=think, template_args=arguments)
        config = family.config(think=think, template_args=arguments)
        if re.search(r"<(?!/|\|end|\|END)[^<>/]*think[^<>]*>\s*\Z", prompt) and not opens_thinking(config, prompt):
            return None
        prompts |= {prompt} if think else set()
    return "has efforts" if len(prompts) > 1 else "has none"


def schemas(family: Family) -> str | None:
    tools, words = NESTED
    text = family.prompt(ASK, tools=tools)
    return "whole" if all(word in text for word in words) else None


def calls(family: Family) -> str | None:
    """Random calls are written by the template, pass the grammar, and are read back equal in pieces."""
    rng = random.Random(0)
    if faults := [fault for _ in range(RANDOM_TURNS) if (fault := family.fault(rng))]:
        print(f"{len(faults)} of {RANDOM_TURNS}, such as {min(faults, key=len)}", file=sys.stderr)
        return None
    return "plain prompt" if family.traits.tools is PLAIN else "own format"


def grammar(family: Family) -> str | None:
    """It refuses a value of the wrong type, and under `none` any call."""
    tools = NESTED[0]
    right, wrong = (family.written(tools, [("search", {"filters": value})]) for value in ([], 5))
    holds = family.allows(tools, right) and not family.allows(tools, wrong) and not family.allows(tools, right, "none")
    return "holds" if holds else None


def forgery(family: Family) -> str | None:
    def controls(text: str) -> list[int]:
        return [id for id in family.tokenizer.encode_escaped(family.prompt(Message("user", text))) if id >= 256]

    return "stays text" if controls(" ".join(family.tokenizer.added)) == controls("Hello") else None


def as_transformers(family: Family, pretrained: AutoTokenizer, renderings: list[tuple]) -> str | None:
    for _, messages, variables, _ in renderings:
        ours, theirs = both_renderings(pretrained, messages, variables)
        if ours != theirs or family.tokenizer.encode(ours or "") != pretrained.encode(theirs or ""):
            return None
    return "same" if renderings else None


def main(folder: Path) -> None:
    logging.disable()
    checks: list[Callable[[Family], str | None]] = [
        *(two_turns, odd_turns, thinking, efforts),
        *(schemas, calls, grammar, forgery),
    ]
    counts: Counter[tuple[str, str]] = Counter()
    for file in sorted(folder.glob("*.jinja")):
        outcomes = {}
        with patch("edgespec.models.tokenizer.render_chat", wraps=render_chat) as rendering:
            with tempfile.TemporaryDirectory() as scratch:
                family, pretrained = Family(file.read_text(), Path(scratch)), AutoTokenizer.from_pretrained(scratch)
            for check in checks:
                try:
                    outcomes[check.__name__] = check(family) or "FAILED"
                except InputError:
                    outcomes[check.__name__] = "refused"
        renderings = [call.args for call in rendering.call_args_list]
        outcomes["as_transformers"] = as_transformers(family, pretrained, renderings) or "FAILED"
        counts.update(outcomes.items())
        print(f"{file.stem:50}", *(f"{outcome:15}" for outcome in outcomes.values()))
    for (check_name, outcome), count in sorted(counts.items()):
        print(f"{check_name:16} {outcome:15} {count}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
