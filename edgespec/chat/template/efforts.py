"""The reasoning effort that a template is told. Each template knows a few words for it, and may refuse the others."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # as clients send them, from least to most
_STANDARD = "reasoning_effort"  # the variable that clients set
_VARIABLES = (_STANDARD, "thinking_effort")
_NONSENSE = "ZqEffort"
_USUAL = ["low", "medium", "high"]
_OPEN_THOUGHT = re.compile(r"<([^<>/\s]*think[^<>\s]*)>\s*\Z")


@dataclass(frozen=True)
class Efforts:
    """What one template makes of each of `EFFORTS`. The default is a template that has no use for any."""

    variable: str = _STANDARD
    words: Mapping[str, str] = field(default_factory=dict)  # for each effort, the nearest that the template knows
    marks: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # of a thought that only this effort opens
    is_switch: bool = False  # the template opens a thought only when it is told an effort

    @staticmethod
    def learn(render: Callable[[dict[str, Any]], str]) -> "Efforts":
        """`render` gives a prompt for some arguments, or nothing if the template refuses them."""
        usual = _OPEN_THOUGHT.findall(render({}))
        for variable in _VARIABLES:
            strange, prompts = render({variable: _NONSENSE}), {effort: render({variable: effort}) for effort in EFFORTS}
            if _NONSENSE in strange:  # the template passes any word on, to a model that was trained on three
                return Efforts(variable, {effort: _nearest(effort, _USUAL) for effort in EFFORTS})
            if not (known := [effort for effort, prompt in prompts.items() if prompt not in ("", strange)]):
                continue
            # A template that ignores a word that it does not know takes that for its least effort.
            ignored = EFFORTS[: EFFORTS.index(known[0])] if strange else ()
            words = {effort: effort if effort in ignored else _nearest(effort, known) for effort in EFFORTS}
            tags = {effort: _OPEN_THOUGHT.findall(prompts[word]) for effort, word in words.items()}
            marks = {effort: (f"<{tag[0]}>", f"</{tag[0]}>") for effort, tag in tags.items() if tag and tag != usual}
            return Efforts(variable, words, marks, is_switch=bool(marks) and not usual)
        return Efforts()

    def requested(self, arguments: Mapping[str, Any], think: bool | None) -> str | None:
        """The one of `EFFORTS` that a template's arguments and the choice to think ask for, if any."""
        effort = arguments.get(_STANDARD, "high" if think and self.is_switch else None)
        return effort if effort in EFFORTS else None

    def translated(self, arguments: Mapping[str, Any], effort: str | None) -> dict[str, Any]:
        """The arguments with that effort in the template's own words. One that names the template's variable stays."""
        if not effort or not self.words or (self.variable != _STANDARD and self.variable in arguments):
            return dict(arguments)
        return {**arguments, self.variable: self.words[effort]}


def _nearest(effort: str, known: list[str]) -> str:
    """The higher of two that are as near. An effort that thinks never becomes one that does not."""
    rank = EFFORTS.index(effort)
    ranks = [EFFORTS.index(each) for each in known if each != "none" or effort == "none"]
    return EFFORTS[min(ranks, key=lambda other: (abs(other - rank), -other), default=rank)]
