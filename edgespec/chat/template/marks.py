"""The marks that set a model's thinking apart, and those that only wrap its answer."""

import re

from edgespec.models.tokenizer import Tokenizer
from edgespec.session.output.parser import HEADER_END, Syntax

USUAL = ("<think>", "</think>")  # taken for thinking at the start of any model's reply

_PAIRS = (
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),  # Kimi K3
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
    ("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ("<|think:start|>", "<|think:end|>"),
    ("<longcat_think>", "</longcat_think>"),
    ("◁think▷", "◁/think▷"),  # Kimi-VL
    ("[THINK]", "[/THINK]"),  # Magistral, Ministral
    ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),  # Apriel
    ("Here is my thought process:", "Here is my response:"),  # Granite 3.2
    USUAL,
)
# Each group counts for a template that has its first mark.
_WRAPPERS = (
    ("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ("<|START_TEXT|>", "<|END_TEXT|>"),
    ("[BEGIN FINAL RESPONSE]", "[END FINAL RESPONSE]"),
    ("<|end_of_msg|>", "<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ("<|content_text|>", "<|message_model|>", "<|end_message|>"),
    ("<|content|>", "<|begin|>assistant"),
    ("<|python_tag|>",),
)
_NEXT_MESSAGE = "<|start|>assistant"
_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"


def reply_syntax(tokenizer: Tokenizer, before: str, after: str) -> tuple[Syntax, str]:
    """The syntax of a model's replies, and what leads from its thinking into its answer.

    `before` and `after` are what its template writes around a thought, up to the answer, or empty if it leaves that
    out. The syntax has no thinking if neither the template nor the vocabulary shows any.
    """

    def known(mark: str) -> bool:
        return mark in tokenizer.template or tokenizer.id_of(mark) is not None

    if known(HEADER_END) and known("<|channel|>"):
        marks = f"<|channel|>analysis{HEADER_END}", f"<|end|>{_NEXT_MESSAGE}"
        return Syntax(thinking=marks, channels=True), f"<|channel|>final{HEADER_END}"
    if known(HEADER_END) and known("<|eom|>"):
        marks = f" to=self{HEADER_END}", f"<|eom|>{_NEXT_MESSAGE}"
        return Syntax(thinking=marks, channels=True), f" to=user{HEADER_END}"

    shown = [pair for pair in _PAIRS if before.rstrip().endswith(pair[0])]
    opening, closing = re.search(rf"({_TAG})\s*$", before), re.match(rf"\s*({_TAG})", after)
    if opening and closing and "think" in opening[1].lower():
        shown.append((opening[1], closing[1]))
    shown += [pair for pair in _PAIRS if pair[0] in tokenizer.template or (pair != USUAL and known(pair[1]))]
    shown += [pair for pair in _PAIRS if all(map(known, pair))]
    thinking = shown[0] if shown else None
    silent = tuple(mark for group in _WRAPPERS if group[0] in tokenizer.template for mark in group)
    return Syntax(thinking=thinking, silent=silent), after.partition(thinking[1])[2] if thinking else ""


def thought_margins(syntax: Syntax, written: str, *, is_empty: bool) -> tuple[str, str]:
    """The line ends before and after the mark that closes a thought, from a template's text around that mark.

    A thought that `is_empty` shows only whether the family uses line ends at all. SmolLM3 is given one after an empty
    thought, but leaves a blank line after a real one, and with less it may go on thinking in its answer.
    """
    if syntax.channels or not syntax.thinking:
        return "", ""
    found = re.search(rf"(\n*){re.escape(syntax.thinking[1])}(\n*)", written)
    return (found[1], found[2]) if found and not (is_empty and (found[1] or found[2])) else ("\n", "\n\n")
