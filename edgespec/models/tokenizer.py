"""A model's tokenizer and chat template."""

import datetime
import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from edgespec import limits
from edgespec.errors import InputError
from edgespec.models.end_tokens import declared_end_tokens, turn_endings
from edgespec.models.escaping import between_markers
from edgespec.models.loading.hub import read_config
from edgespec.models.tokenizing.jinja import render_chat
from edgespec.models.tokenizing.kept import KeptTokenizer, tokenizer_files
from edgespec.models.tokenizing.parts import TokenizerParts
from edgespec.models.tokenizing.resolving import resolve
from edgespec.models.tokenizing.verbatim import read_verbatim

_SLICE = 2**19  # characters
_PROBE = "ZqProbe"
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's
# A byte-level vocabulary spells a visible byte as itself, and the others in their order from U+0100 on.
_HIDDEN_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_BYTES = {chr(256 + _HIDDEN_BYTES.index(byte) if byte in _HIDDEN_BYTES else byte): byte for byte in range(256)}
# To Transformers these are options of its own, so whoever gives one does not mean a template's variable.
_NOT_VARIABLES = frozenset(
    {"self", "conversation", "conversations", "messages", "chat_template", "add_generation_prompt"}
    | {"continue_final_message", "tokenize", "sanitize_control_tokens", "padding", "truncation", "max_length"}
    | {"return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"}
)


class TooLongError(InputError):
    """A prompt does not fit the model's context. `tokens` is its length, or as much of that as was counted."""

    def __init__(self, message: str, *, tokens: int = 0, context: int = 0) -> None:
        super().__init__(message)
        self.tokens, self.context = tokens, context


class Tokenizer:
    """Any number of threads may use one at once."""

    def __init__(self, folder: Path) -> None:
        self._codec, self._config, self._python_template = read_verbatim(folder) or _resolved(folder)
        self.pipeline = self._codec.pipeline  # None for a tokenizer that is written in Python
        self.size = self._config.size
        self.special_tokens = {"start": self._config.start, "end": self._config.end}
        self.added = self._config.added  # the text of each token that is matched first, and whether it is special
        self.template = "".join(self._config.templates.values())  # its source; empty if it has none in Jinja
        self.has_template = bool(self._config.templates or self._python_template)
        self._takes_parts = False
        self._takes_parts = self._shows(_as_parts(_PROBE)) and not self._shows(_PROBE)
        known = self._config.end_tokens
        ends = [text for text in self.added if self.id_of(text) in known]
        endings = turn_endings(lambda turns: self.render(turns, reply=False), self.added, ends, self.template)
        self.end_tokens = frozenset(token for token in (*known, *map(self.id_of, endings)) if token is not None)

    @cached_property
    def table(self) -> dict[str, int]:
        """Every token's id, by its name in the vocabulary. For a few, `id_of` is quicker."""
        return self._codec.table()

    def id_of(self, name: str) -> int | None:
        """The id of the token that has this name in the vocabulary, if one has."""
        return self._codec.id_of(name)

    @cached_property
    def identity(self) -> str:
        """Equal for two tokenizers whose ids stand for the same text."""
        # This is ascii(sorted(table.items())), two calls that would hold the GIL for a third of a second.
        pairs = ", ".join(f"({name!a}, {self.table[name]})" for name in sorted(self.table))
        return hashlib.sha256(f"[{pairs}]".encode()).hexdigest()

    def encode(self, text: str, *, start: bool = False, most: int = limits.SEQUENCE_TOKENS) -> list[int]:
        """With `start`, the ids begin as the model expects a document to. Text far past `most` ids is refused early."""
        self._check(text, most)
        opening = self._config.named.get("bos_token")
        return self._codec.encode(text, start and not (opening and text.startswith(opening)))

    def encode_escaped(self, text: str, *, start: bool = False, most: int = limits.SEQUENCE_TOKENS) -> list[int]:
        """Like `encode`, but a control token that has been escaped is ordinary text."""
        first, *others = between_markers(text)
        if not others:
            return self.encode(text, start=start, most=most)
        self._check(text, most)
        ids, newline = self._codec.encode("", start) + self._codec.encode(first, False), self._codec.encode("\n", False)
        for piece in filter(None, others):
            # SentencePiece adds a space at the start of a text, so a piece goes after a newline unless the two merge.
            led = self._codec.encode(f"\n{piece}", False)
            ids += led[len(newline) :] if led[: len(newline)] == newline else self._codec.encode(piece, False)
        return ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self._codec.decode(list(tokens))

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, in UTF-8. That may be only part of a character."""
        before = self._codec.encode("a", False)[-1:]  # a tokenizer may trim the space that opens a text
        text = self.decode([*before, token]).removeprefix(self.decode(before))
        if "\N{REPLACEMENT CHARACTER}" in text:
            piece = self._codec.name_of(token)
            if byte := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if set(piece) <= _BYTES.keys():
                return bytes(_BYTES[letter] for letter in piece)
        return text.encode()

    def byte_level_tokens(self) -> list[bytes] | None:
        """The bytes of every token by id, if this is a byte-level vocabulary. An id with no token has none."""
        from tokenizers.decoders import ByteLevel

        if not (self.pipeline and isinstance(self.pipeline.decoder, ByteLevel)):
            return None
        names = (self.pipeline.id_to_token(token) or "" for token in range(self.size))
        return [
            name.encode()
            if name in self.added or set(name).difference(_BYTES)
            else bytes(map(_BYTES.__getitem__, name))
            for name in names
        ]

    def render(
        self,
        messages: list[dict[str, Any]],
        *,
        reply: bool,
        arguments: Mapping[str, Any] | None = None,
        date: datetime.date | None = None,
    ) -> str:
        """The chat template's text for these messages; with `reply`, up to where the assistant's answer begins."""
        variables = dict(arguments or {})
        if name := min(variables.keys() & _NOT_VARIABLES, default=None):
            raise InputError(f"{name} cannot be passed to a chat template. Leave it out of the template's arguments.")
        variables["add_generation_prompt"] = reply
        if self._takes_parts:
            messages = [turn | {"content": _as_parts(turn["content"])} for turn in messages]
        try:
            if self._python_template:
                variables.pop("thinking", None)  # mlx-lm passes `enable_thinking` on under the name that it takes
                return str(self._python_template(messages, tokenize=False, **variables))
            today = date or datetime.date.today()
            return render_chat(self._config.templates, messages, self._config.named | variables, today)
        except Exception as error:
            raise InputError(f"The model's chat template refuses this conversation: {error}") from error

    def _shows(self, content: object) -> bool:
        try:
            return _PROBE in self.render([{"role": "user", "content": content}], reply=False)
        except InputError:
            return False

    def _check(self, text: str, most: int) -> None:
        if not isinstance(text, str):
            raise InputError(f"The prompt must be text, not {type(text).__name__}.")
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise InputError(f"The text is not valid Unicode at character {error.start}. Save it as UTF-8.") from None
        if size > limits.PROMPT_BYTES:
            raise TooLongError(f"The prompt is {size:,} bytes, over the limit of {limits.PROMPT_BYTES >> 20} MiB.")
        if len(text) > _SLICE:
            self._refuse_if_far_too_long(text, most)

    def _refuse_if_far_too_long(self, text: str, most: int) -> None:
        count = 0
        for begin in range(0, len(text), _SLICE):
            count += len(self._codec.encode(text[begin : begin + _SLICE], False)) - 8  # a cut can add a few ids
            if count > most:
                message = f"The prompt has at least {count:,} tokens, but the context holds {most:,}."
                raise TooLongError(message, tokens=count, context=most)


def same_tokenizer(folder: Path, other: Path) -> bool:
    """Whether two models' files would give the very same tokenizer."""
    return _sources(folder) == _sources(other)


def _resolved(folder: Path) -> TokenizerParts:
    kept = KeptTokenizer(folder)
    if not (parts := kept.read()):
        kept.write(parts := resolve(folder))
    return parts


def _sources(folder: Path) -> tuple[object, ...]:
    config = read_config(folder)
    contents = {file.relative_to(folder): file.read_bytes() for file in tokenizer_files(folder)}
    return contents, declared_end_tokens(folder), config.get("model_type"), config.get("tokenizer_class")


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
