"""A model's tokenizer and chat template."""

import datetime
import hashlib
import inspect
import re
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from mlx_lm.utils import load_tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.chat_template_utils import encode_marked_chat

from edgespec import limits
from edgespec.errors import InputError, ModelError
from edgespec.models.end_tokens import declared_end_tokens, turn_endings
from edgespec.models.escaping import is_escaped
from edgespec.models.host import quietly
from edgespec.models.loading.files import tidied
from edgespec.models.loading.hub import read_config

_SLICE = 2**19  # characters
_FILES = ("*token*", "*vocab*", "*merges*", "*.model", "*template*", "*template*/*", "tekken*")
_PROBE = "ZqProbe"
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's
_BYTES = {letter: byte for byte, letter in bytes_to_unicode().items()}  # as byte-level vocabularies spell them
# Takes the place of the function that reads the clock. Transformers lets a template be given only plain values.
_DATE_MACRO = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in edgespec_date.items() %}{% set date.text = date.text | replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)
_DATE_CODES = (*(f"%{letter}" for letter in "aAbBcdDeFHIjmMpRSTwxXyYzZ"), "%-d", "%-m", "%-H", "%-I")
# Arguments of Transformers' own functions, which it would not pass on to a template.
_NOT_VARIABLES = frozenset(
    {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "conversations", "messages"}
    - {"tools", "documents", "kwargs"}
)


class TooLongError(InputError):
    """A prompt does not fit the model's context. `tokens` is its length, or as much of that as was counted."""

    def __init__(self, message: str, *, tokens: int = 0, context: int = 0) -> None:
        super().__init__(message)
        self.tokens, self.context = tokens, context


class Tokenizer:
    """Any number of threads may use one at once."""

    def __init__(self, folder: Path) -> None:
        declared = declared_end_tokens(folder)
        try:
            self.pretrained, self._wrapper = _load_quietly(folder, declared)  # Transformers' own, and mlx-lm's or None
            self.table: dict[str, int] = self.pretrained.get_vocab()
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise ModelError(f"The tokenizer in {folder} needs its own code, which edgespec never runs.") from error
            cause = " ".join(str(error).split())[:200]
            raise ModelError(f"The tokenizer in {folder} cannot be read ({cause}). Download it again.") from error
        # With no tokenizer files, Transformers makes up an empty tokenizer from the model's type.
        if not self.table.keys() - set(self.pretrained.all_special_tokens):
            raise ModelError(f"{folder} has no tokenizer files. Copy tokenizer.json and its config there.")
        self.size: int = max(self.table.values()) + 1
        self.special_tokens: dict[str, int | None] = {
            "start": self.pretrained.bos_token_id,
            "end": self.pretrained.eos_token_id,
        }
        # The text of each token that is matched before any other, and whether it is marked as special.
        self.added: dict[str, bool] = {
            each.content: each.special for each in self.pretrained.added_tokens_decoder.values()
        }
        self.has_template: bool = self._wrapper is None or self._wrapper.has_chat_template
        self.pretrained.model_max_length = sys.maxsize  # or it warns of long prompts, which are checked here
        self.template: str = _install_template(self.pretrained)  # its source; empty if it has none in Jinja
        self._encode("", False)  # the first call turns off any truncation, which threads must not race to do
        self._takes_parts = False
        self._takes_parts = self._shows(_as_parts(_PROBE)) and not self._shows(_PROBE)
        known = {*declared, self.pretrained.eos_token_id} if self._wrapper is None else self._wrapper.eos_token_ids
        ends = [text for text in self.added if self.table[text] in known]
        endings = turn_endings(lambda turns: self.render(turns, reply=False), self.added, ends, self.template)
        self.end_tokens: frozenset[int] = frozenset({*known, *map(self.table.__getitem__, endings)} - {None})

    @cached_property
    def identity(self) -> str:
        """Equal for two tokenizers whose ids stand for the same text."""
        return hashlib.sha256(ascii(sorted(self.table.items())).encode()).hexdigest()

    def encode(self, text: str, *, start: bool = False, most: int = limits.SEQUENCE_TOKENS) -> list[int]:
        """With `start`, the ids begin as the model expects a document to. Text far past `most` ids is refused early."""
        self._check(text, most)
        start = start and not (self.pretrained.bos_token and text.startswith(self.pretrained.bos_token))
        return self._encode(text, start)

    def encode_escaped(self, text: str, *, start: bool = False, most: int = limits.SEQUENCE_TOKENS) -> list[int]:
        """Like `encode`, but a control token that has been escaped is ordinary text."""
        if not is_escaped(text):
            return self.encode(text, start=start, most=most)
        self._check(text, most)
        return self._encode("", start) + encode_marked_chat(self.pretrained, text)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.pretrained.decode(list(tokens), clean_up_tokenization_spaces=False))

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, in UTF-8. That may be only part of a character."""
        before = self._encode("a", False)[-1:]  # a tokenizer may trim the space that opens a text
        text = self.decode([*before, token]).removeprefix(self.decode(before))
        if "\N{REPLACEMENT CHARACTER}" in text:
            piece = self.pretrained.convert_ids_to_tokens(token)
            if byte := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if set(piece) <= _BYTES.keys():
                return bytes(_BYTES[letter] for letter in piece)
        return text.encode()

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
        if "strftime_now" in self.template:
            variables["edgespec_date"] = {code: (date or datetime.date.today()).strftime(code) for code in _DATE_CODES}
        if not self.template:
            variables.pop("thinking", None)
        if self._takes_parts:
            messages = [turn | {"content": _as_parts(turn["content"])} for turn in messages]
        # mlx-lm's wrapper chooses whether to think in the template's place, so it renders only its own, in Python.
        apply = self.pretrained.apply_chat_template if self.template else self._wrapper.apply_chat_template
        try:
            return str(apply(messages, tokenize=False, add_generation_prompt=reply, **variables))
        except Exception as error:
            raise InputError(f"The model's chat template refuses this conversation: {error}") from error

    def _shows(self, content: object) -> bool:
        try:
            return _PROBE in self.render([{"role": "user", "content": content}], reply=False)
        except InputError:
            return False

    def _encode(self, text: str, start: bool) -> list[int]:
        return list(self.pretrained.encode(text, add_special_tokens=start, verbose=False))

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
            count += len(self._encode(text[begin : begin + _SLICE], False)) - 8  # a cut can add a few ids
            if count > most:
                message = f"The prompt has at least {count:,} tokens, but the context holds {most:,}."
                raise TooLongError(message, tokens=count, context=most)


def same_tokenizer(folder: Path, other: Path) -> bool:
    """Whether two models' files would give the very same tokenizer."""
    return _sources(folder) == _sources(other)


def _sources(folder: Path) -> tuple[object, ...]:
    config = read_config(folder)
    files = {file for pattern in _FILES for file in folder.glob(pattern) if file.is_file()}
    contents = {file.relative_to(folder): file.read_bytes() for file in files}
    return contents, declared_end_tokens(folder), config.get("model_type"), config.get("tokenizer_class")


def _install_template(pretrained: Any) -> str:
    """Make its templates read the date from a variable, and return their source."""
    source = pretrained.chat_template
    if not source or pretrained.init_kwargs.get("chat_template_type"):
        return ""
    named = source if isinstance(source, dict) else {"default": source}
    dated = {name: _DATE_MACRO + text if "strftime_now" in text else text for name, text in named.items()}
    pretrained.chat_template = dated if isinstance(source, dict) else dated["default"]
    return "".join(named.values())


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _load_quietly(folder: Path, end_tokens: list[int]) -> tuple[Any, Any]:
    """mlx-lm's wrapper triples the time, and adds only a family's end tokens or a template in Python."""
    with quietly(), tidied(folder) as view:
        if end_tokens and _has_jinja_template(view):
            return AutoTokenizer.from_pretrained(view, trust_remote_code=False), None
        wrapper = load_tokenizer(view, {"trust_remote_code": False}, eos_token_ids=end_tokens or None)
        return wrapper._tokenizer, wrapper  # mlx-lm gives no other way to it


def _has_jinja_template(folder: Path) -> bool:
    config = read_config(folder, "tokenizer_config.json") if (folder / "tokenizer_config.json").exists() else {}
    file = folder / "chat_template.jinja"
    template = file.read_bytes() if file.exists() else config.get("chat_template")
    return bool(template) and "chat_template_type" not in config
