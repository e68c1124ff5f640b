"""The tokenizer, chat templates, end tokens and recommended settings in a GGUF file's metadata."""

from edgespec.models.loading.gguf.vocabulary.files import tokenizer_files
from edgespec.models.loading.gguf.vocabulary.pipeline import check_vocabulary

__all__ = ["check_vocabulary", "tokenizer_files"]
