"""What of a conversation the model sees, once all of it no longer fits the context."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from edgespec.chat.messages import Conversation, FilePlace
from edgespec.chat.prompts import prompt_of
from edgespec.chat.template.config import PromptConfig
from edgespec.models.prompt import Prompt
from edgespec.models.tokenizer import TooLongError

_AFTER_DROPPING = 0.6  # of what the files leave. Dropping turns means reading the rest again, so it is done seldom
_LEAST_ROOM = 128  # tokens that a reply keeps even at the cost of a file, or 1/32 of the context if that is less


def fit(config: PromptConfig, conversation: Conversation, room: int, begun: int = 0) -> tuple[Prompt, Conversation]:
    """The prompt for the next reply, and the conversation with the view that gives that prompt.

    `room` tokens are wanted beside the `begun` that the reply has already. The oldest turns go first, and leave their
    files behind. Where files leave little, the reply and the turns share it. A file goes only if it does not fit beside
    the last turn and the newer files, and comes back when it does.
    """
    context, messages, first = config.model.context_length - begun, conversation.messages, conversation.first_in_view

    def within(start: int, files: Sequence[FilePlace], most: int) -> Prompt | None:
        return prompt_within(config, _viewing(conversation, start, files), most)

    earlier = max((index for index in range(first) if messages[index].role == "user"), default=0)
    after_dropping = min(context - room, int(_AFTER_DROPPING * config.model.context_length) - begun)
    if first and within(earlier, conversation.kept_files, after_dropping):  # as when the context has grown
        conversation, first = _viewing(conversation, 0, ()), 0
    if not conversation.dropped_files and (prompt := prompt_within(config, conversation, context - room)):
        return prompt, conversation

    starts = [first, *(index for index in range(first + 1, len(messages)) if messages[index].role == "user")]
    least_room = min(room, _LEAST_ROOM, config.model.context_length // 32)
    files: list[FilePlace] = []
    file_tokens = 0
    if last_turn := within(starts[-1], files, context):
        for place in sorted(conversation.file_places.values(), reverse=True):
            if place[0] < starts[-1] and (prompt := within(starts[-1], [place, *files], context - least_room)):
                files.insert(0, place)
                file_tokens = len(prompt) - len(last_turn)

    left = config.model.context_length - file_tokens
    most = context - max(least_room, min(room, left // 2))
    start = first
    if not within(first, files, most):
        most = min(most, file_tokens + int(_AFTER_DROPPING * left) - begun)
        start = starts[bisect_left(starts[:-1], True, key=lambda start: bool(within(start, files, most)))]
    fitted = _viewing(conversation, start, files)
    return prompt_of(config, fitted.in_view), fitted


def prompt_within(config: PromptConfig, conversation: Conversation, most: int) -> Prompt | None:
    """The prompt for what is in view, unless that has more than `most` tokens."""
    try:
        prompt = prompt_of(config, conversation.in_view)
    except TooLongError:
        return None
    return prompt if len(prompt) <= most else None


def _viewing(conversation: Conversation, first: int, files: Sequence[FilePlace]) -> Conversation:
    return replace(conversation, first_in_view=first, kept_files=tuple(place for place in files if place[0] < first))
