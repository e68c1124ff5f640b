"""What a chat template can do, found by giving it small conversations and reading what it writes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from edgespec.chat.messages import Tool
from edgespec.chat.template.marks import reply_syntax
from edgespec.chat.tools.formats import CHANNEL, TAGGED, CallFormat, formats
from edgespec.errors import InputError
from edgespec.models.escaping import escaper
from edgespec.models.tokenizer import Tokenizer
from edgespec.session.output.parser import Syntax

Turn = dict[str, Any]  # a message as a template takes it

# Words that no template writes of itself.
_VALUE = "ZqValue"
NAME, ARGUMENTS = "zq_tool", {"zq_key": _VALUE}
_QUESTION, _ANSWER, _THOUGHT, _RESULT, _NOTE = "ZqQuestion", "ZqAnswer", "ZqThought", "ZqResult", "ZqNote"
_ASK: Turn = {"role": "user", "content": _QUESTION}
_REPLY: Turn = {"role": "assistant", "content": _ANSWER}
_PARAMETERS = {"type": "object", "properties": {"zq_key": {"type": "string", "description": "A key."}}}
_TOOL: Tool = {"type": "function", "function": {"name": NAME, "description": _NOTE, "parameters": _PARAMETERS}}
_THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True, kw_only=True)
class ToolStyle:
    """How tools, calls and results are put to a model."""

    variable: str | None = None  # the template's, for the definitions; None if they go in the system prompt
    format: CallFormat
    sample: str  # between the marks of a call to NAME with ARGUMENTS; of two, if they share their marks
    bare_sample: str  # the same of one call with no arguments
    writes_calls: bool = False  # else they go in the assistant's content
    writes_several: bool = True  # in one turn
    writes_results: bool = False  # else they go in a user's message
    user_may_follow: bool = True  # straight after a result


@dataclass(frozen=True, kw_only=True)
class Traits:
    syntax: Syntax  # without calls
    answer_opening: str  # what leads from thinking into the answer
    thinking_key: str  # the field of a message that the template reads thinking from
    needs_thinking: bool  # it refuses a reply without that field
    has_switch: bool  # it can be told whether to think
    thinks_by_default: bool
    spaces_reply: bool  # it writes the space before a reply, which the model wrote too
    takes_system: bool
    keeps_system: bool  # a system message in mid-conversation stays in its place
    tools: ToolStyle
    escape: Callable[[str], str]  # for what users and tools say
    escape_reply: Callable[[str], str]  # leaves the marks of thinking and of calls


_known: WeakKeyDictionary[Tokenizer, Traits] = WeakKeyDictionary()


def traits_of(tokenizer: Tokenizer) -> Traits:
    if tokenizer not in _known:
        _known[tokenizer] = _Probe(tokenizer).traits()
    return _known[tokenizer]


def switch(think: bool | None) -> dict[str, bool]:
    """The arguments that tell a template whether to think."""
    return {} if think is None else {"enable_thinking": think, "thinking": think}


def _between_marks(format: CallFormat, text: str) -> str:
    if format.opening not in text:
        return ""
    body = text[text.index(format.opening) + (0 if format.leading else len(format.opening)) :]
    if format.closing:
        return body.partition(format.closing)[0]
    return body[: max(body.rfind("}"), body.rfind("}]") + 1) + 1]  # less what ends the turn


def _inline_style(format: CallFormat) -> ToolStyle:
    assert format.write is not None
    sample, bare = format.write([(NAME, ARGUMENTS)] * 2), format.write([(NAME, {})])
    return ToolStyle(format=format, sample=_between_marks(format, sample), bare_sample=_between_marks(format, bare))


PLAIN = _inline_style(TAGGED)


class _Probe:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._written: list[str] = []

    def traits(self) -> Traits:
        key, before, after = self._thinking()
        syntax, answer_opening = reply_syntax(self._tokenizer, before, after)
        default, on, off = (self._render([_ASK], reply=True, arguments=switch(think)) for think in (None, True, False))
        note = {"role": "system", "content": _NOTE}
        with_note = self._render([_ASK, _REPLY, note, _ASK], reply=True)
        tools = self._tools()
        own = {*(syntax.thinking or ()), tools.format.opening, tools.format.closing} if not syntax.channels else set()
        controls = self._controls("".join([*self._written, *own, *syntax.silent]))
        return Traits(
            syntax=syntax,
            answer_opening=answer_opening,
            thinking_key=key,
            needs_thinking=bool(before) and not self._render([_ASK, _REPLY]),
            has_switch=on != off,
            thinks_by_default=default == on != off or syntax.channels,
            spaces_reply=bool(default) and self._render([_ASK, _REPLY]).startswith(f"{default} {_ANSWER}"),
            takes_system=_NOTE in self._render([note, _ASK], reply=True) or not default,
            keeps_system=0 <= with_note.find(_ANSWER) < with_note.find(_NOTE) or not self._tokenizer.has_template,
            tools=tools,
            escape=escaper(controls),
            escape_reply=escaper(controls - own),
        )

    def _render(self, turns: list[Turn], *, reply: bool = False, arguments: Mapping[str, Any] | None = None) -> str:
        """Empty if the template refuses."""
        try:
            self._written.append(self._tokenizer.render(turns, reply=reply, arguments=arguments))
        except InputError:
            return ""
        return self._written[-1]

    def _thinking(self) -> tuple[str, str, str]:
        """The key that it reads, and its text before a thought and from there to the answer."""
        for key in _THINKING_KEYS:
            text = self._render([_ASK, _REPLY | {key: _THOUGHT}], arguments=switch(True))
            if found := re.search(f"{_QUESTION}(.*){_THOUGHT}(.*){_ANSWER}", text, re.DOTALL):
                return key, found[1], found[2]
        return _THINKING_KEYS[0], "", ""

    def _tools(self) -> ToolStyle:
        for variable in ("tools", "xml_tools"):
            if _NOTE in (prompt := self._render([_ASK], reply=True, arguments={variable: [_TOOL]})):
                return self._native_tools(variable, prompt) or PLAIN
        return PLAIN

    def _native_tools(self, variable: str, prompt: str) -> ToolStyle | None:
        """None if the template's calls are in no format that can be read."""

        def render(*turns: Turn, reply: bool = True) -> str:
            return self._render([_ASK, *turns], reply=reply, arguments={variable: [_TOOL]})

        ids = "call00000", "call00001"
        calls = [{"id": id, "type": "function", "function": {"name": NAME, "arguments": ARGUMENTS}} for id in ids]
        result = {"role": "tool", "tool_call_id": ids[0], "name": NAME, "content": _RESULT}
        once, twice = ({"role": "assistant", "content": "", "tool_calls": calls[:count]} for count in (1, 2))
        bare = once | {"tool_calls": [calls[0] | {"function": {"name": NAME, "arguments": {}}}]}
        called, writes_results = render(once, reply=False), _RESULT in render(once, result)
        if _VALUE not in called:
            # A bare result that reads as the user's own words makes a model call the tool again.
            is_marked = render(once, result) != render(once, {"role": "user", "content": _RESULT})
            return self._inline_tools(variable, prompt, writes_results and is_marked)
        turn, begun = called.rpartition(_QUESTION)[2], called.removeprefix(prompt).lstrip()
        for format in formats():
            placed = "<|channel|>" in turn if format is CHANNEL else not format.leading or begun.startswith("{")
            if writes_results and placed and format.read(_between_marks(format, turn), [_TOOL]) == [(NAME, ARGUMENTS)]:
                both = render(twice, reply=False).rpartition(_QUESTION)[2]
                several = both.count(_VALUE) == 2
                return ToolStyle(
                    variable=variable,
                    format=format,
                    sample=_between_marks(format, both if several else turn),
                    bare_sample=_between_marks(format, render(bare, reply=False).rpartition(_QUESTION)[2]),
                    writes_calls=True,
                    writes_several=several,
                    writes_results=True,
                    user_may_follow=bool(render(once, result, _ASK)),
                )
        return None

    def _inline_tools(self, variable: str, prompt: str, writes_results: bool) -> ToolStyle | None:
        """A template that leaves calls to the content: its prompt names their mark, or else its vocabulary has it."""
        inline = [format for format in formats() if format.write]
        for place in (prompt, self._tokenizer.table):
            if format := next((each for each in inline if each.opening in place), None):
                return replace(_inline_style(format), variable=variable, writes_results=writes_results)
        return None

    def _controls(self, written: str) -> set[str]:
        """The special tokens, and the other added ones that the template writes. `<table>` is neither."""
        added = self._tokenizer.added
        return {text for text, special in added.items() if special or (text in written and re.search(r"[<\[]", text))}
