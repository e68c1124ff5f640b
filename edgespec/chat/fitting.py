"""What of a conversation the model sees, once all of it no longer fits the context."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from threading import Lock

import mlx.core as mx
from cachetools import LRUCache, cached

from edgespec.chat.attachments import Attachment
from edgespec.chat.documents.text_files import whole_characters
from edgespec.chat.excerpts import Excerpts, FilePlace, Passage, headed
from edgespec.chat.messages import Conversation
from edgespec.chat.prompts import prompt_of
from edgespec.chat.template.config import PromptConfig
from edgespec.chat.template.traits import traits_of
from edgespec.models.model import Model
from edgespec.models.prompt import Prompt
from edgespec.models.tokenizer import TooLongError

_AFTER_DROPPING = 0.6  # of what the files leave. Dropping turns means reading the rest again, so it is done seldom
_LEAST_ROOM = 128  # tokens that a reply keeps even at the cost of a file, or 1/32 of the context if that is less
_PASSAGE_SHARE = 0.4  # of the context, at most, so that a follow-up still sees the turns before it
_CPU_PASSAGE_TOKENS, _GPU_PASSAGE_TOKENS = 2048, 4096  # each question prefills its own: 20 s at 100 tokens a second
_PASSAGE_BYTES = 450
_RESULT_TOKENS = 8192  # of a tool, or a quarter of the context
_TOKEN_CHARACTERS = 16  # more than a token has on average
_FIRST_COUNTED = 4  # characters of a file for each token of the context


@dataclass(frozen=True)
class LongFiles:
    """The files that cannot be given whole, and the tokens that their passages may have."""

    files: tuple[Attachment, ...]
    blank: Excerpts  # for these files, with no passages yet
    room: int


def long_files(config: PromptConfig, conversation: Conversation, room: int) -> LongFiles | None:
    """None if all the files fit beside the last turn, or if no passages would. `room` is wanted for the reply.

    The files that were attached last stay whole if they fit together. Others do if they leave room for the passages.
    """
    model, places = config.model, conversation.file_places
    sizes = {file: _file_tokens(model, file) for file in sorted(places, key=places.__getitem__, reverse=True)}

    def beside_last_turn(files: Sequence[Attachment], excerpts: Excerpts | None = None) -> int:
        """The tokens that the last turn leaves, with these files and none of the others."""
        question, *rest = replace(conversation, messages=conversation.messages[start:]).excerpted(None).messages
        typed = excerpts.around(question.typed) if excerpts else question.typed
        question = replace(question, content=typed, image_places=())
        prompt = prompt_within(config, Conversation(messages=(question, *rest)), model.context_length)
        return model.context_length - len(prompt) - sum(sizes[file] for file in files) if prompt else 0

    def blank(files: Sequence[Attachment]) -> Excerpts:
        return Excerpts(files=tuple(places[file] for file in files), names=tuple(file.name for file in files))

    start = max(index for index, message in enumerate(conversation.messages) if message.role == "user")
    least_room = _least_room(model, room)
    if beside_last_turn([*sizes]) >= least_room:
        return None
    whole = [file for file in sizes if places[file][0] == max(places.values())[0]]
    if beside_last_turn(whole) < least_room:
        whole = []
    spare = beside_last_turn(whole, blank([*sizes])) - room - tokens_for_passages(model)
    for file, size in sizes.items():
        if file not in whole and size <= spare:
            whole, spare = [*whole, file], spare - size
    files = sorted((file for file in sizes if file not in whole), key=places.__getitem__)
    left = beside_last_turn(whole, blank(files))
    budget = min(tokens_for_passages(model), max(left - room, (left - least_room) // 2))
    return LongFiles(tuple(files), blank(files), budget) if budget >= tokens_for_passages(model) // 4 > 0 else None


def tokens_for_passages(model: Model) -> int:
    most = _GPU_PASSAGE_TOKENS if mx.default_device() == mx.gpu else _CPU_PASSAGE_TOKENS
    return min(most, int(_PASSAGE_SHARE * model.context_length))


def passage_bytes(model: Model) -> int:
    """Even at a token for each byte, a passage fits in the room for them."""
    return max(min(_PASSAGE_BYTES, tokens_for_passages(model) // 2), 8)


def passage_tokens(model: Model, passage: Passage) -> int:
    return _tokens_as_text(model, headed([passage]) + "\n\n")


def fit_result(model: Model, text: str) -> str:
    most = min(_RESULT_TOKENS, model.context_length // 4)
    kept = text[: most * _TOKEN_CHARACTERS]
    while (count := _tokens_as_text(model, kept)) > most:
        kept = kept[: len(kept) * most // count]
    if len(kept) == len(text):
        return text
    return f"{kept}\n[The result is cut here, at {len(kept):,} of its {len(text):,} characters.]"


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
    least_room = _least_room(config.model, room)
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


def _least_room(model: Model, room: int) -> int:
    return min(room, _LEAST_ROOM, model.context_length // 32)


@cached(LRUCache(4096), key=lambda model, file: (model.identity, model.context_length, hash(file)), lock=Lock())
def _file_tokens(model: Model, file: Attachment) -> int:
    """What a file adds to a prompt. Of one that is longer than the context, only enough is counted to show that."""
    characters = _FIRST_COUNTED * model.context_length
    while True:
        start = Attachment.join("", [replace(file, text=file.text[:characters])]) + "\n\n"
        try:
            count = _tokens_as_text(model, start)
        except TooLongError:
            return model.context_length + 1
        if count > model.context_length or characters >= len(file.text):
            return count
        characters *= 2


def _tokens_as_text(model: Model, text: str) -> int:
    """A control token in a file or a result is spelled out in the prompt, and so takes several."""
    return len(model.tokenizer.encode_escaped(traits_of(model.tokenizer).escape(whole_characters(text))))


def _viewing(conversation: Conversation, first: int, files: Sequence[FilePlace]) -> Conversation:
    return replace(conversation, first_in_view=first, kept_files=tuple(place for place in files if place[0] < first))
