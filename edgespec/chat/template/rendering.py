"""Stage 2: turns become text, through the model's template. Control tokens in what the turns say are escaped."""

from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

from edgespec.chat.documents.text_files import whole_characters
from edgespec.chat.messages import Message
from edgespec.chat.template.config import PromptConfig
from edgespec.chat.template.thinking import without_thinking
from edgespec.chat.template.traits import Traits, Turn
from edgespec.chat.template.turns import parsed_calls
from edgespec.chat.tools.formats import python_escaped
from edgespec.models.escaping import with_markers_restored
from edgespec.notices import notice_once
from edgespec.pictures import Picture

PLACEHOLDER = "\ue000edgespec\ue001"  # stands for a message's content, to find where a template puts that


class PromptText(NamedTuple):
    """A prompt's text, and the parts of it that are not simply tokenized."""

    text: str
    pictures: list[Picture]  # one for each marker in the text
    generated: list[tuple[str, Message]]  # each reply that has its ids, after the text between the last one and it


def render(config: PromptConfig, turns: Sequence[Message], *, reply: bool = True) -> PromptText:
    """With `reply`, the text goes on to where the assistant's answer begins."""
    given = _template_input(turns, config.traits)
    pictures = [picture for turn in turns for picture in turn.images]

    def text_of(given: list[Turn]) -> str:
        text = with_markers_restored(_apply_template(config, given, reply))
        if reply and config.think is False and config.traits.syntax.thinking:
            text = without_thinking(config, text)
        return whole_characters(config.model.vision.padded(text) if pictures and config.model.vision else text)

    text = text_of(given)
    replies = {index: turn for index, turn in enumerate(turns) if turn.tokens and turn.content}
    if not (replies and config.model.tokenizer.has_template):
        return PromptText(text, pictures, [])
    # A template may trim or cut a reply, so only a text without the replies shows where each begins.
    blanked = [turn | {"content": PLACEHOLDER} if index in replies else turn for index, turn in enumerate(given)]
    return PromptText(text, pictures, list(zip(text_of(blanked).split(PLACEHOLDER), replies.values(), strict=False)))


def _apply_template(config: PromptConfig, turns: list[Turn], reply: bool) -> str:
    opening: list[Turn] = [{"role": "system", "content": config.system}] if config.system else []
    if not config.model.tokenizer.has_template:
        notice_once("This model has no chat template, so the conversation is given to it as plain text.")
        lines = [f"{turn['role'].capitalize()}: {turn['content']}" for turn in opening + turns]
        return "\n\n".join([*lines, "Assistant:"] if reply else lines)
    if opening and not config.traits.takes_system:
        notice_once("This model takes no system prompt, so it is put at the start of the first message.")
        lead, content = f"{config.system}\n\n", turns[0]["content"]
        content = lead + content if isinstance(content, str) else [{"type": "text", "text": lead}, *content]
        opening, turns = [turns[0] | {"content": content}], turns[1:]
    return config.model.tokenizer.render(opening + turns, reply=reply, arguments=config.arguments, date=config.date)


def _template_input(messages: Sequence[Message], traits: Traits) -> list[Turn]:
    """The messages as dictionaries. Calls are numbered afresh, so that a client's own ids cannot change the prompt."""
    style, turns, numbers = traits.tools, [], count()
    waiting: list[Turn] = []  # calls, in the order in which their results come
    for message in messages:
        escape = traits.escape_reply if message.role == "assistant" else traits.escape
        is_spaced = traits.spaces_reply and message.role == "assistant"
        turn: Turn = {"role": message.role, "content": escape(message.content).removeprefix(" " if is_spaced else "")}
        if message.images:
            turn["content"] = [
                {"type": "text", "text": escape(part)} if isinstance(part, str) else {"type": "image"}
                for part in message.parts
            ]
        if message.tool_calls:
            waiting = [
                {
                    "id": style.format.id.format(name=name, number=next(numbers)),
                    "type": "function",
                    "function": {"name": name, "arguments": _quotable(arguments) if style.needs_escapes else arguments},
                }
                for name, arguments in traits.escape_json(parsed_calls(message.tool_calls))
            ]
            if style.writes_calls:
                turn["tool_calls"] = list(waiting)
        elif message.role == "tool":
            call = waiting.pop(0)
            turn |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        has_field = message.thinking or (traits.needs_thinking and message.role == "assistant")
        # Beside a call, gpt-oss's template takes content or thinking but not both.
        if has_field and not (traits.syntax.channels and message.tool_calls and message.content):
            turn[traits.thinking_key] = traits.escape(message.thinking)
        turns.append(turn)
    return turns


def _quotable(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: python_escaped(value) if isinstance(value, str) else value for key, value in arguments.items()}
