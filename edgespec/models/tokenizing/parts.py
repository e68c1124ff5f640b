"""What a model's tokenizer files come to, once they are resolved."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import tokenizers


class Codec(Protocol):
    """Between text and ids. Any number of threads may use one at once."""

    @property
    def pipeline(self) -> tokenizers.Tokenizer | None:
        """None for a tokenizer that is written in Python."""

    def encode(self, text: str, start: bool) -> list[int]:
        """With `start`, the ids include those that the tokenizer adds to a document."""

    def decode(self, tokens: list[int]) -> str:
        """With special tokens, and with no spaces cleaned up."""

    def table(self) -> dict[str, int]:
        """Every token's id, by its name in the vocabulary."""

    def id_of(self, name: str) -> int | None:
        """One entry of the table, which may take long to make whole."""

    def name_of(self, token: int) -> str:
        """The reverse of `id_of`."""


@dataclass(frozen=True)
class PipelineCodec:
    """A tokenizer that the `tokenizers` library runs by itself, as nearly all are."""

    pipeline: tokenizers.Tokenizer

    def encode(self, text: str, start: bool) -> list[int]:
        return self.pipeline.encode_batch([text], add_special_tokens=start)[0].ids  # a batch lets other threads run

    def decode(self, tokens: list[int]) -> str:
        return self.pipeline.decode(tokens, skip_special_tokens=False)

    def table(self) -> dict[str, int]:
        return self.pipeline.get_vocab()

    def id_of(self, name: str) -> int | None:
        return self.pipeline.token_to_id(name)

    def name_of(self, token: int) -> str:
        return self.pipeline.id_to_token(token) or ""


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    """All that is known of a tokenizer beside its codec, as JSON can hold it."""

    size: int  # one more than the highest id
    added: dict[str, bool]  # the text of each token that is matched before any other, and whether it is special
    named: dict[str, str]  # `bos_token` and the like, which a template has as variables
    start: int | None
    end: int | None
    end_tokens: list[int]  # that the configs or mlx-lm declare
    templates: dict[str, str]  # in Jinja, by name


class TokenizerParts(NamedTuple):
    codec: Codec
    config: TokenizerConfig
    python_template: Callable[..., str] | None = None  # in place of Jinja; it is called as `apply_chat_template` is
