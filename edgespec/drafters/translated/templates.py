"""A prompt in the target's chat template, put into the draft model's.

The turns are read back from the prompt itself. So the draft model sees tools, calls and thinking as the target writes
them, and needs nothing that a saved sequence lacks.
"""

import contextlib
import os
import re
from itertools import groupby

from edgespec.drafters.translated.vocabulary import Vocabulary
from edgespec.errors import InputError
from edgespec.models.tokenizer import Tokenizer

_QUESTION, _ANSWER, _NEXT = "ZqQuestion", "ZqAnswer", "ZqNext"
_NO_THOUGHT = re.compile(r"<think>\s*</think>\s*")  # how templates turn thinking off

Turn = dict[str, str]


class Templates:
    def __init__(self, own: Tokenizer, target: Tokenizer, vocabulary: Vocabulary) -> None:
        """`vocabulary` is the target's."""
        self._own, self._vocabulary = own, vocabulary
        self._roles = _role_headers(target) if own.has_template else {}
        self._headers = re.compile(f"({'|'.join(map(re.escape, self._roles)) or '(?!)'})")

    def translate(self, prompt: str) -> tuple[list[int], str]:
        """The draft model's ids up to where the reply begins, and the text that the reply begins with."""
        *earlier, last = self._turns(prompt)
        if earlier and last["role"] == "assistant":
            begun = last["content"] if "<think>" in self._own.added else _NO_THOUGHT.sub("", last["content"])
            as_user = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in earlier]
            for turns in (earlier, as_user):  # some templates refuse a system prompt
                with contextlib.suppress(InputError):
                    return self._own.encode(self._own.render(_merged(turns), reply=True)), begun
        return self._own.encode("", start=True), self._vocabulary.without_controls(prompt)

    def _turns(self, prompt: str) -> list[Turn]:
        opening, *pieces = self._headers.split(prompt)
        roles = ["system", *(self._roles[header] for header in pieces[::2])]
        contents = map(self._vocabulary.without_controls, [opening, *pieces[1::2]])
        return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]


def _role_headers(tokenizer: Tokenizer) -> dict[str, str]:
    """The text with which a template opens a turn, and that turn's role. Empty if its turns cannot be told apart."""
    turns = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
    try:
        asked = tokenizer.render(turns[:1], reply=True)
        answered = tokenizer.render([*turns, {"role": "user", "content": _NEXT}], reply=False)
    except InputError:
        return {}
    before_answer, _, after_answer = answered.partition(_QUESTION)[2].partition(_ANSWER)
    # A past answer and the next one may differ in the marks of thinking, which follow the header.
    assistant = os.path.commonprefix([before_answer, asked.partition(_QUESTION)[2]]).partition("<think>")[0]  # noqa: RUF071
    ends = [tokenizer.decode([token]) for token in tokenizer.end_tokens]
    assistant, user = (_after_end(gap, ends) for gap in (assistant, after_answer.partition(_NEXT)[0]))
    if not (assistant and user) or assistant == user:
        return {}
    system = user.replace("user", "system").replace("User", "System")
    return {system: "system", assistant: "assistant", user: "user"}


def _after_end(gap: str, ends: list[str]) -> str:
    """What stands between two turns, less the end of the first."""
    gap = gap.lstrip()
    return next((gap.removeprefix(end).lstrip() for end in ends if gap.startswith(end)), gap)


def _merged(turns: list[Turn]) -> list[Turn]:
    said = [turn for turn in turns if turn["content"].strip()]
    return [
        {"role": role, "content": "\n\n".join(turn["content"].strip() for turn in run)}
        for role, run in groupby(said, lambda turn: turn["role"])
    ]
