"""A conversation as the text of a prompt, with the marks in what users and tools say escaped."""

import datetime
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from edgespec.chat.documents.text_files import whole_characters
from edgespec.chat.messages import Message, Tool
from edgespec.chat.template.marks import USUAL
from edgespec.chat.template.tool_forms import shown_tools
from edgespec.chat.template.traits import PLAIN, Turn, switch, traits_of
from edgespec.chat.template.turns import arranged, as_turns, calls_of, escaped
from edgespec.chat.tools.definitions import ToolChoice
from edgespec.chat.tools.reader import CallReader
from edgespec.models.escaping import with_markers_restored
from edgespec.models.tokenizer import Tokenizer
from edgespec.notices import notice_once
from edgespec.session.output.parser import ReplyParser, Syntax

_PLAIN_TOOLS = """You can call these tools:
{tools}

To call one, write this and then stop. Its result comes back in <tool_response> tags.
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


@dataclass(frozen=True, kw_only=True)
class Framing:
    """All that a prompt holds beside its messages."""

    date: datetime.date | None = None  # what a template is told that today is
    system: str | None = None
    tools: tuple[Tool, ...] = ()
    think: bool | None = None
    image_tiles: int | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)


class Renderer:
    def __init__(self, tokenizer: Tokenizer, framing: Framing) -> None:
        self.tokenizer, self.framing = tokenizer, framing
        self.traits = traits_of(tokenizer)
        self._effort = self.traits.efforts.asked(framing.arguments, framing.think)
        self.marks = self.traits.efforts.marks.get(self._effort or "") or self.traits.syntax.thinking or USUAL

    def arrange(self, messages: Sequence[Message]) -> list[Message]:
        """The messages as the template is given them."""
        style = self.traits.tools
        last_asked = max((index for index, each in enumerate(messages) if each.role == "user"), default=0)
        if not style.writes_calls:
            messages = [self._with_calls(each, index > last_asked) for index, each in enumerate(messages)]
        may_think = bool(self.traits.syntax.thinking) and self.framing.think is not False
        return arranged(messages, self.traits, may_think=may_think)

    def text(self, messages: Sequence[Message], *, reply: bool = True) -> str:
        """For arranged messages; with `reply`, up to where the assistant's answer begins."""
        text = with_markers_restored(self._from_template(as_turns(messages, self.traits), reply))
        if reply and self.framing.think is False and self.traits.syntax.thinking:
            text = self._without_thinking(text)
        return whole_characters(text)

    def opens_thinking(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.marks[0])

    def closes_thinking(self, prompt: str) -> bool:
        """Whether it ends with a thought that is over. A mark that closes every message does not show that."""
        before, closing, rest = prompt.rpartition(self.marks[1])
        is_own_mark = "think" in closing.lower() or self.opens_thinking(before)
        return is_own_mark and not rest.strip()

    def syntax(self, choice: ToolChoice) -> Syntax:
        tools, format = self.framing.tools, self.traits.tools.format
        calls = CallReader(format, tools, several=choice.several) if tools and choice.mode != "none" else None
        return replace(self.traits.syntax, thinking=self.marks, calls=calls)

    def written(self, message: Message, *, opened: bool = False) -> str:
        """How the model would have written a reply so far, after a prompt that may have opened its thinking."""
        traits, (opening, closing) = self.traits, self.marks
        content = traits.escape_reply(message.content)
        thinking, gap = traits.escape(message.thinking), "" if traits.syntax.channels else "\n"
        if not (opened or thinking):
            wrapped = content and (traits.syntax.channels or traits.answer_opening.strip())
            return whole_characters(traits.answer_opening + content if wrapped else content)
        answer = content and f"{gap}{closing}{traits.answer_opening or 2 * gap}{content}"
        return whole_characters(("" if opened else opening + gap) + thinking + answer)

    @cached_property
    def _shown_tools(self) -> list[Tool]:
        return shown_tools(self.tokenizer, self.framing.tools)

    @cached_property
    def _history_syntax(self) -> Syntax:
        """For reading earlier replies, whose calls count whatever tools are on offer now."""
        calls = CallReader(self.traits.tools.format, self.framing.tools)
        return replace(self.traits.syntax, thinking=self.marks, calls=calls)

    def _with_calls(self, message: Message, current: bool) -> Message:
        """With its calls in its content. It keeps its thinking while its question is being answered."""
        format = self.traits.tools.format
        if not message.tool_calls:
            return message
        calls, kept = calls_of(message.tool_calls), message.thinking if current else ""
        own = self.tokenizer.decode(own_tokens(self.tokenizer, message))
        parser = ReplyParser(self._history_syntax)
        read = parser.add(own) + parser.finish(whole=True)
        if (read.text, read.thinking, calls_of(read.tool_calls)) == (message.content, kept, calls):
            return replace(message, content=own, thinking="")
        content = "\n".join(filter(None, [message.content, format.write(escaped(calls, self.traits.escape))]))
        written = self.written(Message("assistant", content, thinking=kept)) if kept else content
        return replace(message, content=written, thinking="", tokens=())

    def _without_thinking(self, prompt: str) -> str:
        """A model that its template cannot tell not to think is given a thought that is already over."""
        opening, closing = self.marks
        gap = "" if self.traits.syntax.channels else "\n"
        if self.opens_thinking(prompt):
            return prompt + closing + gap
        # Many models that never think have the usual marks in their vocabulary.
        opens_itself = self.marks != USUAL or opening in self.tokenizer.template
        if self.traits.has_switch or self.closes_thinking(prompt) or not opens_itself:
            return prompt
        answer = "" if self.framing.tools else self.traits.answer_opening  # a call may need another opening
        return prompt + opening + gap + closing + (answer or gap)

    def _from_template(self, turns: list[Turn], reply: bool) -> str:
        framing, style = self.framing, self.traits.tools
        system = self.traits.escape_reply(framing.system or "")
        tools = escaped(self._shown_tools, self.traits.escape)
        arguments = self.traits.efforts.told(framing.arguments, self._effort) | switch(framing.think)
        if tools and style is PLAIN:
            notice_once("This model's template has no tools that edgespec can read, so a plain prompt describes them.")
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            system = "\n\n".join(filter(None, [system, _PLAIN_TOOLS.format(tools=listed)]))
        elif tools and style.variable:
            arguments[style.variable] = tools

        opening = [{"role": "system", "content": system}] if system else []
        if not self.tokenizer.has_template:
            notice_once("This model has no chat template, so the conversation is given to it as plain text.")
            lines = [f"{turn['role'].capitalize()}: {turn['content']}" for turn in opening + turns]
            return "\n\n".join([*lines, "Assistant:"] if reply else lines)
        if opening and not self.traits.takes_system:
            notice_once("This model takes no system prompt, so it is put at the start of the first message.")
            opening, turns = [_led_by(f"{system}\n\n", turns[0])], turns[1:]
        return self.tokenizer.render(opening + turns, reply=reply, arguments=arguments, date=framing.date)


def _led_by(text: str, turn: Turn) -> Turn:
    content = turn["content"]
    return turn | {
        "content": text + content if isinstance(content, str) else [{"type": "text", "text": text}, *content]
    }


def own_tokens(tokenizer: Tokenizer, message: Message) -> list[int]:
    """A reply's ids without its end token, or none if they cannot be this tokenizer's."""
    tokens = list(message.tokens)
    if tokens and tokens[-1] in tokenizer.end_tokens:
        tokens.pop()
    return tokens if tokens and max(tokens) < tokenizer.size else []
