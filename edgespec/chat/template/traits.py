"""What a chat template can do, found by giving it small conversations and reading what it writes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from edgespec.chat.messages import Tool
from edgespec.chat.template.efforts import Efforts
from edgespec.chat.template.marks import reply_syntax, thought_margins
from edgespec.chat.tools.formats import FORMATS, HERMES, INLINE, PYTHONIC, CallFormat
from edgespec.chat.tools.reader import CallReader
from edgespec.errors import InputError
from edgespec.models.escaping import escaper
from edgespec.models.tokenizer import Tokenizer
from edgespec.session.output.parser import Syntax

Turn = dict[str, Any]  # a message as a template takes it

# Words that no template writes of itself.
_VALUE = "ZqValue"
_NAME, _ARGUMENTS = "zq_tool", {"zq_key": _VALUE}
_QUESTION, _ANSWER, _THOUGHT, _RESULT, _NOTE = "ZqQuestion", "ZqAnswer", "ZqThought", "ZqResult", "ZqNote"
_ASK: Turn = {"role": "user", "content": _QUESTION}
_REPLY: Turn = {"role": "assistant", "content": _ANSWER}
_PARAMETERS = {"type": "object", "properties": {"zq_key": {"type": "string", "description": "A key."}}}
_TOOL: Tool = {"type": "function", "function": {"name": _NAME, "description": _NOTE, "parameters": _PARAMETERS}}
_NESTED = {"zq_key": {"type": "array", "description": "", "items": {"anyOf": [{"type": "string", "pattern": _VALUE}]}}}
_NESTED_TOOL: Tool = _TOOL | {"function": _TOOL["function"] | {"parameters": _PARAMETERS | {"properties": _NESTED}}}
_THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True, kw_only=True)
class ToolStyle:
    """How tools, calls and results are put to a model."""

    variable: str | None = None  # the template's, for the definitions; None if they go in the system prompt
    format: CallFormat
    prints_json: bool = True  # the template shows a schema with every keyword, at any depth
    needs_escapes: bool = False  # it puts text between Python's quotes as it is
    writes_calls: bool = False  # else they go in the assistant's content
    writes_several: bool = True  # in one turn
    writes_results: bool = False  # else they go in a user's message
    user_may_follow: bool = True  # straight after a result


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What one template does. In the comments, "it" is that template."""

    syntax: Syntax  # without calls
    answer_opening: str  # what leads from thinking into the answer
    thought_margins: tuple[str, str]  # the line ends before and after the mark that closes a thought
    efforts: Efforts
    thinking_key: str  # the field of a message that the template reads thinking from
    needs_thinking: bool  # it refuses a reply without that field
    has_switch: bool  # it can be told whether to think
    thinks_by_default: bool
    spaces_reply: bool  # it writes the space before a reply, which the model wrote too
    takes_system: bool
    needs_user_first: bool  # it refuses a conversation that the user does not begin
    keeps_system: bool  # a system message in mid-conversation stays in its place
    tools: ToolStyle
    escape: Callable[[str], str]  # for what users and tools say
    escape_reply: Callable[[str], str]  # leaves the marks of thinking and of calls

    def escape_json(self, value: Any) -> Any:
        """A JSON value with each of its strings escaped."""
        if isinstance(value, dict):
            return {self.escape_json(key): self.escape_json(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape_json(item) for item in value]
        return self.escape(value) if isinstance(value, str) else value


_known: WeakKeyDictionary[Tokenizer, Traits] = WeakKeyDictionary()


def traits_of(tokenizer: Tokenizer) -> Traits:
    if tokenizer not in _known:
        _known[tokenizer] = _Probe(tokenizer).traits()
    return _known[tokenizer]


def switch(think: bool | None) -> dict[str, bool]:
    """The arguments that tell a template whether to think."""
    return {} if think is None else {"enable_thinking": think, "thinking": think}


PLAIN = ToolStyle(format=HERMES)


def render_tool(tokenizer: Tokenizer, variable: str, tool: Tool) -> str:
    """A small prompt with one tool in it, or nothing if the template refuses the tool."""
    return _Probe(tokenizer).render([_ASK], reply=True, arguments={variable: [tool]})


def _format_of(turn: str) -> CallFormat | None:
    """The format of the sample call in a turn. One whose description fits goes before one that reads any JSON."""
    for as_described in (True, False):
        for format in FORMATS:
            if CallReader(format, [_TOOL]).read_sample(turn, as_described=as_described) == [(_NAME, _ARGUMENTS)]:
                return format
    return None


class _Probe:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._written: list[str] = []

    def traits(self) -> Traits:
        key, before, after = self._thinking()
        syntax, answer_opening = reply_syntax(self._tokenizer, before, after)
        default, on, off = (self.render([_ASK], reply=True, arguments=switch(think)) for think in (None, True, False))
        note = {"role": "system", "content": _NOTE}
        with_note = self.render([_ASK, _REPLY, note, _ASK], reply=True)
        tools = self._tools()
        own = {*(syntax.thinking or ()), tools.format.opening, tools.format.closing} if not syntax.channels else set()
        controls = self._controls("".join([*self._written, *own, *syntax.silent]))
        return Traits(
            syntax=syntax,
            answer_opening=answer_opening,
            thought_margins=thought_margins(syntax, after or off.rpartition(_QUESTION)[2], is_empty=not after),
            efforts=Efforts.learn(lambda effort: self.render([_ASK], reply=True, arguments=switch(True) | effort)),
            thinking_key=key,
            needs_thinking=bool(before) and not self.render([_ASK, _REPLY]),
            has_switch=on != off,
            thinks_by_default=default == on != off or syntax.channels,
            spaces_reply=bool(default) and self.render([_ASK, _REPLY]).startswith(f"{default} {_ANSWER}"),
            takes_system=_NOTE in self.render([note, _ASK], reply=True) or not default,
            needs_user_first=not all(_ANSWER in self.render([_REPLY, *more], reply=True) for more in ([], [_ASK])),
            keeps_system=0 <= with_note.find(_ANSWER) < with_note.find(_NOTE) or not self._tokenizer.has_template,
            tools=tools,
            escape=escaper(controls),
            escape_reply=escaper(controls - own),
        )

    def render(self, turns: list[Turn], *, reply: bool = False, arguments: Mapping[str, Any] | None = None) -> str:
        """Empty if the template refuses."""
        try:
            self._written.append(self._tokenizer.render(turns, reply=reply, arguments=arguments))
        except InputError:
            return ""
        return self._written[-1]

    def _thinking(self) -> tuple[str, str, str]:
        """The field that holds a thought, and what the template writes before one and from there to the answer."""
        for key in _THINKING_KEYS:
            text = self.render([_ASK, _REPLY | {key: _THOUGHT}], arguments=switch(True))
            if found := re.search(f"{_QUESTION}(.*){_THOUGHT}(.*){_ANSWER}", text, re.DOTALL):
                return key, found[1], found[2]
        return _THINKING_KEYS[0], "", ""

    def _tools(self) -> ToolStyle:
        for variable in ("tools", "xml_tools"):
            if _NOTE in (prompt := self.render([_ASK], reply=True, arguments={variable: [_TOOL]})):
                if not (style := self._native_tools(variable, prompt)):
                    break
                nested = self.render([_ASK], reply=True, arguments={variable: [_NESTED_TOOL]})
                return replace(style, prints_json=_VALUE in nested)
        return PLAIN

    def _native_tools(self, variable: str, prompt: str) -> ToolStyle | None:
        """None if the template's calls are in no format that can be read."""

        def render(*turns: Turn, reply: bool = True) -> str:
            return self.render([_ASK, *turns], reply=reply, arguments={variable: [_TOOL]})

        def calling(*calls: Mapping[str, Any]) -> Turn:
            functions = [{"name": _NAME, "arguments": arguments} for arguments in calls]
            listed = [{"id": f"call0000{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
            return {"role": "assistant", "content": "", "tool_calls": listed}

        once = calling(_ARGUMENTS)
        result = {"role": "tool", "tool_call_id": "call00000", "name": _NAME, "content": _RESULT}
        called, writes_results = render(once, reply=False), _RESULT in render(once, result)
        if _VALUE not in called:
            # A bare result that reads as the user's own words makes a model call the tool again.
            is_marked = render(once, result) != render(once, {"role": "user", "content": _RESULT})
            return self._inline_tools(variable, prompt, writes_results and is_marked)
        turn = called.removeprefix(prompt) if called.startswith(prompt) else called.rpartition(_QUESTION)[2]
        if not (writes_results and (format := _format_of(turn))):
            return None
        return ToolStyle(
            variable=variable,
            format=format,
            needs_escapes=format is PYTHONIC and f"\\\\{_VALUE}" not in render(calling({"zq_key": f"\\{_VALUE}"})),
            writes_calls=True,
            writes_several=render(calling(_ARGUMENTS, _ARGUMENTS), reply=False).count(_VALUE) == 2,
            writes_results=True,
            user_may_follow=bool(render(once, result, _ASK)),
        )

    def _inline_tools(self, variable: str, prompt: str, writes_results: bool) -> ToolStyle | None:
        """A template that leaves calls to the content: its prompt names their mark, or else its vocabulary has it."""
        formats = [each for each in INLINE if each.opening in prompt]
        formats += [each for each in INLINE if self._tokenizer.id_of(each.opening) is not None]
        return ToolStyle(format=formats[0], variable=variable, writes_results=writes_results) if formats else None

    def _controls(self, written: str) -> set[str]:
        """The special tokens, and the other added ones that the template writes. `<table>` is neither."""
        added = self._tokenizer.added
        return {text for text, special in added.items() if special or (text in written and re.search(r"[<\[]", text))}
