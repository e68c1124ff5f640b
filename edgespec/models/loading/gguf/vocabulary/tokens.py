"""A file's tokens, and what each is for."""

import re
from collections import Counter
from typing import Any

from edgespec.errors import ModelError
from edgespec.models.loading.gguf.vocabulary.keys import Metadata, damaged, list_of, value_of

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # of `tokenizer.ggml.token_type`

_PADDING = re.compile(r"\[PAD\d+\]|<dummy\d+>")  # with which converters fill a vocabulary up to its embedding's rows
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file has room for only three end tokens, so llama.cpp knows the others by name.
_END_NAMES = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|eot|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<|flush|>", "<|calls|>", "<|ifm|im_end|>", "<｜end▁of▁sentence｜>"),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
)
# Beside either pair, as in gpt-oss, `<|end|>` ends only one message of a reply.
_CHANNEL_ENDS = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})


class Tokens:
    """Padding at the end is left out, as it is from the model's own tokenizer, so that it is never drawn."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._listed = list_of(metadata, "tokenizer.ggml.tokens", str)
        self.names: list[str] = [name or f"[EMPTY_{token}]" for token, name in enumerate(self._listed)]
        while self.names and _PADDING.fullmatch(self.names[-1]):
            self.names.pop()
        if not self.names:
            raise ModelError("The GGUF file holds no tokenizer. Convert the model again with its tokenizer files.")
        self.ids = {name: token for token, name in enumerate(self.names)}
        if len(self.ids) < len(self.names):  # as are two that are not UTF-8, once they are read
            raise damaged(f"it has the token {Counter(self.names).most_common(1)[0][0][:40]!r} more than once")
        self.types: list[int] = self.column("token_type", int) or [NORMAL] * len(self.names)
        for name in self.ids.keys() & _END_NAMES:  # early converters left them as ordinary tokens
            self.types[self.ids[name]] = CONTROL

    def column(self, key: str, *types: type) -> list[Any]:
        """A value for each token, or none at all."""
        values = list_of(self._metadata, f"tokenizer.ggml.{key}", *types)
        if 0 < len(values) < len(self._listed):
            raise damaged(f"tokenizer.ggml.{key} has {len(values):,} entries for {len(self._listed):,} tokens")
        return values[: len(self.names)]

    def named(self, role: str) -> str | None:
        """The token that the file gives a role, such as "bos"."""
        key = f"tokenizer.ggml.{role}_token_id"
        is_sentencepiece = self._metadata.get("tokenizer.ggml.model") == "llama"
        token = value_of(self._metadata, key, _SENTENCEPIECE_IDS.get(role, -1) if is_sentencepiece else -1)
        if 0 <= token < len(self.names):
            return self.names[token]
        if role in ("bos", "eos") and token not in (-1, 2**32 - 1):  # either stands for none
            raise damaged(f"{key} is {token:,}, but there are {len(self.names):,} tokens")
        return None

    def added(self) -> dict[str, bool]:
        """The tokens that are matched in a text before any other, and whether each is special."""
        return {
            name: kind != USER_DEFINED
            for name, kind in zip(self.names, self.types, strict=True)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        }

    def ends(self) -> list[int]:
        """The ids that end a reply."""
        names = self.ids.keys() & {*_END_NAMES, *map(self.named, ("eos", "eot", "eom"))}
        # llama.cpp ends at any `</s>`, but to Qwen and Gemma that is a tag of HTML.
        if "</s>" in self.ids and self.types[self.ids["</s>"]] == CONTROL:
            names.add("</s>")
        if any(pair <= names for pair in _CHANNEL_ENDS):
            names.discard("<|end|>")
        listed = list_of(self._metadata, "tokenizer.ggml.eos_token_ids", int)  # as Ollama writes them
        return sorted({*map(self.ids.__getitem__, names), *(token for token in listed if 0 <= token < len(self.names))})
