"""Reading a model's tokenizer files with Transformers, which completes and corrects them in ways of its own."""

import sys
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from edgespec.errors import ModelError
from edgespec.models.end_tokens import declared_end_tokens
from edgespec.models.host import quietly
from edgespec.models.loading.files import tidied
from edgespec.models.loading.hub import read_config
from edgespec.models.tokenizing.parts import PipelineCodec, TokenizerConfig, TokenizerParts

# A class that overrides none of these only hands text and ids to its pipeline.
_CODEC_METHODS = ("encode", "_encode_plus", "decode", "_decode", "get_vocab", "convert_ids_to_tokens")


class TransformersCodec:
    """A tokenizer whose class does some of the work in Python."""

    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        self.pipeline: tokenizers.Tokenizer | None = getattr(pretrained, "backend_tokenizer", None)

    def encode(self, text: str, start: bool) -> list[int]:
        return list(self._pretrained.encode(text, add_special_tokens=start, verbose=False))

    def decode(self, tokens: list[int]) -> str:
        return str(self._pretrained.decode(tokens, clean_up_tokenization_spaces=False))

    def table(self) -> dict[str, int]:
        return self._table

    def id_of(self, name: str) -> int | None:
        return self._table.get(name)

    def name_of(self, token: int) -> str:
        return self._pretrained.convert_ids_to_tokens(token)

    @cached_property
    def _table(self) -> dict[str, int]:
        return self._pretrained.get_vocab()


def resolve(folder: Path) -> TokenizerParts:
    """The tokenizer in a folder, or a ModelError that says why there is none."""
    declared = declared_end_tokens(folder)
    try:
        pretrained, wrapper = _load_quietly(folder, declared)
        _restore_splitting(pretrained, folder / "tokenizer.json")
        codec = TransformersCodec(pretrained)
        table = codec.table()
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ModelError(f"The tokenizer in {folder} needs its own code, which edgespec never runs.") from error
        cause = " ".join(str(error).split())[:200]
        raise ModelError(f"The tokenizer in {folder} cannot be read ({cause}). Download it again.") from error
    # With no tokenizer files, Transformers makes up an empty tokenizer from the model's type.
    if not table.keys() - set(pretrained.all_special_tokens):
        raise ModelError(f"{folder} has no tokenizer files. Copy tokenizer.json and its config there.")
    pretrained.model_max_length = sys.maxsize  # or it warns of long prompts, which are checked elsewhere
    codec.encode("", False)  # the first call turns the pipeline's truncation and padding off
    ends = {*declared, pretrained.eos_token_id} if wrapper is None else set(wrapper.eos_token_ids)
    config = TokenizerConfig(
        size=max(table.values()) + 1,
        added={each.content: each.special for each in pretrained.added_tokens_decoder.values()},
        named=pretrained.special_tokens_map,
        start=pretrained.bos_token_id,
        end=pretrained.eos_token_id,
        end_tokens=sorted(ends - {None}),
        templates=_jinja_templates(pretrained),
    )
    in_python = not config.templates and wrapper is not None and wrapper.has_chat_template
    return TokenizerParts(
        PipelineCodec(pretrained.backend_tokenizer) if _is_only_a_pipeline(pretrained) else codec,
        config,
        wrapper.apply_chat_template if in_python else None,
    )


def _restore_splitting(pretrained: Any, file: Path) -> None:
    """Give a byte-level tokenizer the steps that its file spells out, with which the model was trained.

    A class of Transformers puts its own in their place: GPT-2's drops the split between digits that SmolLM2 has.
    """
    from transformers import PreTrainedTokenizerFast

    pipeline = getattr(pretrained, "backend_tokenizer", None)
    is_as_written = type(pretrained) is PreTrainedTokenizerFast or not file.is_file()
    if pipeline is None or is_as_written or not _is_byte_level(pipeline):
        return
    own = tokenizers.Tokenizer.from_file(str(file))
    if _is_byte_level(own) and isinstance(own.pre_tokenizer, pre_tokenizers.Sequence):
        pipeline.normalizer, pipeline.pre_tokenizer = own.normalizer, own.pre_tokenizer
        pipeline.model.ignore_merges = own.model.ignore_merges


def _is_byte_level(pipeline: tokenizers.Tokenizer) -> bool:
    return isinstance(pipeline.model, models.BPE) and isinstance(pipeline.decoder, decoders.ByteLevel)


def _is_only_a_pipeline(pretrained: Any) -> bool:
    from transformers import PreTrainedTokenizerFast

    return all(getattr(type(pretrained), name) is getattr(PreTrainedTokenizerFast, name) for name in _CODEC_METHODS)


def _jinja_templates(pretrained: Any) -> dict[str, str]:
    source = pretrained.chat_template
    if not source or pretrained.init_kwargs.get("chat_template_type"):
        return {}
    return source if isinstance(source, dict) else {"default": source}


def _load_quietly(folder: Path, end_tokens: list[int]) -> tuple[Any, Any]:
    """Transformers' tokenizer, and mlx-lm's wrapper or None.

    The wrapper triples the time, and adds only a family's end tokens or a template in Python.
    """
    with quietly(), tidied(folder) as view:
        from mlx_lm.utils import load_tokenizer  # which also registers a class of tokenizer
        from transformers import AutoTokenizer

        if end_tokens and _has_jinja_template(view):
            return AutoTokenizer.from_pretrained(view, trust_remote_code=False), None
        wrapper = load_tokenizer(view, {"trust_remote_code": False}, eos_token_ids=end_tokens or None)
        return wrapper._tokenizer, wrapper  # mlx-lm gives no other way to it


def _has_jinja_template(folder: Path) -> bool:
    config = read_config(folder, "tokenizer_config.json") if (folder / "tokenizer_config.json").exists() else {}
    file = folder / "chat_template.jinja"
    template = file.read_bytes() if file.exists() else config.get("chat_template")
    return bool(template) and "chat_template_type" not in config
