"""Where a reply is in its thinking, token by token, and the processor that closes thinking at its budget."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import mlx.core as mx

from edgespec.models.tokenizer import Tokenizer
from edgespec.session.processors.protocol import Ids, known
from edgespec.session.request import ThinkingMarks

_LONGEST_CHARACTER = 4  # tokens


@dataclass(frozen=True)
class Phase:
    """A value, so that a draft can be followed without changing anything."""

    tokenizer: Tokenizer
    opening: str
    closing: str
    name: Literal["undecided", "thinking", "closed", "answer"]  # when closed, only new lines have followed the mark
    count: int = 0  # tokens since the phase began
    recent: tuple[int, ...] = ()  # the last of those, enough to hold a mark
    text: str = ""  # what they spell

    @staticmethod
    def first(tokenizer: Tokenizer, marks: ThinkingMarks | None, *, opened: bool) -> "Phase":
        if marks is None:
            return Phase(tokenizer, "", "", "answer")
        return Phase(tokenizer, marks.opening, marks.closing, "thinking" if opened else "undecided")

    def after(self, token: int) -> "Phase":
        if self.name == "answer":
            return self
        recent = (*self.recent, token)[-len(self.opening + self.closing) :]
        text = self.tokenizer.decode(recent)
        if self.name == "undecided":
            if text.lstrip().startswith(self.opening):
                return self._next("thinking")
            if not self.opening.startswith(text.lstrip()):
                return self._next("answer")
        elif self.name == "thinking" and self.closing in text:
            return self._next("closed")
        elif self.name == "closed" and (text.strip("\n") or not text):
            return self._next("answer")
        return replace(self, count=self.count + 1, recent=recent, text=text)

    def _next(self, name: Literal["thinking", "closed", "answer"]) -> "Phase":
        return Phase(self.tokenizer, self.opening, self.closing, name)


@dataclass(frozen=True)
class _Step:
    phase: Phase
    forced: tuple[int, ...] = ()  # what is left of the closing mark and its line ends


class ThinkBudget:
    """After `budget` tokens of thinking, or as soon after as a character is whole, the thought is closed.

    A model that is given the closing mark without the line ends that it was trained with goes on thinking after it.
    """

    def __init__(self, phase: Phase, marks: ThinkingMarks, budget: int) -> None:
        tokenizer, self._budget = phase.tokenizer, budget

        def line_ends(text: str) -> list[int]:  # less the space that some tokenizers begin a text with
            return [token for token in tokenizer.encode(text) if "\n" in tokenizer.decode([token])]

        self._line_end = tuple(line_ends(marks.before_closing))
        self._closing = (*tokenizer.encode(marks.closing), *line_ends(marks.after_closing))
        self._steps = [self._entering(phase)]  # before each token of the reply, and before the next

    @property
    def needs_sync(self) -> bool:
        return self._steps[-1].phase.name in ("undecided", "thinking") or bool(self._steps[-1].forced)

    def adjust(self, logits: mx.array, draft: mx.array, first: int, ids: Ids | None = None) -> mx.array:
        if not self.needs_sync:
            return logits
        steps = self._along(known(draft, first + len(logits) - 1))[first:]
        if not any(step.forced for step in steps):
            return logits
        forced = mx.array([step.forced[0] if step.forced else -1 for step in steps])[:, None]
        columns = mx.arange(logits.shape[1]) if ids is None else mx.array(ids)
        return mx.where(forced < 0, logits, mx.where(columns == forced, 0.0, -mx.inf))  # even past a ban

    def allowed(self, draft: list[int]) -> int:
        for index, (step, token) in enumerate(zip(self._along(draft), draft, strict=False)):
            if step.forced and step.forced[0] != token:
                return index
        return len(draft)

    def forced(self) -> list[int]:
        return list(self._steps[-1].forced)

    def advance(self, tokens: Sequence[int]) -> None:
        self._steps += self._along(tokens)[1:]

    def rewind(self, count: int) -> None:
        del self._steps[count + 1 :]

    def fork(self) -> "ThinkBudget":
        fork = copy.copy(self)
        fork._steps = self._steps.copy()
        return fork

    def _along(self, tokens: Sequence[int]) -> list[_Step]:
        steps = self._steps[-1:]
        for token in tokens:
            phase, forced = steps[-1].phase.after(token), steps[-1].forced
            is_closing = len(forced) > 1 and forced[0] == token
            steps.append(_Step(phase, forced[1:]) if is_closing else self._entering(phase))
        return steps

    def _entering(self, phase: Phase) -> _Step:
        spare = _LONGEST_CHARACTER - 1 if phase.text.endswith("\ufffd") else 0
        is_spent = phase.name == "thinking" and phase.count >= self._budget + spare
        if not is_spent:
            return _Step(phase)
        return _Step(phase, self._closing if phase.text.endswith("\n") else self._line_end + self._closing)
