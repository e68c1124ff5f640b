"""From messages to the prompt that the model sees, in three stages."""

from collections.abc import Sequence
from dataclasses import replace

from edgespec.chat.attachments import Attachment
from edgespec.chat.messages import Message
from edgespec.chat.template.config import PromptConfig
from edgespec.chat.template.rendering import PLACEHOLDER, render
from edgespec.chat.template.tokenising import tokenise
from edgespec.chat.template.turns import normalise
from edgespec.errors import InputError
from edgespec.models.prompt import Prompt, shared_length


def prompt_of(config: PromptConfig, messages: Sequence[Message], *, reply: bool = True) -> Prompt:
    """With `reply`, the prompt goes on to where the assistant's answer begins."""
    turns = normalise(config, messages)
    text = render(config, turns, reply=reply)
    return tokenise(config, text)


def waypoints(config: PromptConfig, messages: Sequence[Message], prompt: Prompt) -> tuple[int, ...]:
    """Where the first message and the last begin, where the last ends, and where the newest files end.

    There another conversation, an edit, another question, or a template that rewrites a reply, branches off.
    """
    others = [[Message("user", PLACEHOLDER)], [*messages[:-1], replace(messages[-1], content=PLACEHOLDER)]]
    for index in [index for index, message in enumerate(messages) if message.files][-1:]:
        question = replace(messages[index], content=Attachment.join(PLACEHOLDER, messages[index].files))
        others.append([*messages[:index], question])
    try:
        branches = [*(prompt_of(config, other) for other in others), prompt_of(config, messages, reply=False)]
    except InputError:  # waypoints only save time, so a template that refuses these must not fail the request
        return ()
    return tuple(max(0, shared_length(prompt.content, branch.content) - 1) for branch in branches)
