"""From a GGUF file's metadata and tensors to mlx-lm's config and parameters. The family table names the code for each.

Whatever a family's code does not read, be it a key or a tensor, might change the numbers, and so is refused.
"""

from importlib import import_module

from edgespec.errors import ModelError
from edgespec.models.families import FAMILIES
from edgespec.models.loading.gguf.architectures.metadata import Metadata
from edgespec.models.loading.gguf.architectures.sources import Architecture, Source, Sources
from edgespec.models.loading.gguf.header import Header

__all__ = ["Architecture", "Source", "architecture_of"]

_NO_MODELS = {  # by `general.architecture` or `general.type`
    "clip": "holds only the part of a model that reads pictures (its mmproj). Name the model's own GGUF file",
    "adapter": "is an adapter for llama.cpp, which edgespec cannot apply. Use a model that it is merged into",
    "controlvector": "is a control vector. Give it with --control-vector, beside a model",
    "imatrix": "is an importance matrix, and no model. Name the model's own GGUF file",
}
_POOLINGS = (1, 2, 3, 4)  # the mean, the first token, the last token, a rank


def architecture_of(header: Header) -> Architecture:
    """How mlx-lm computes what the file describes. One that it cannot compute exactly is refused."""
    metadata = Metadata(header)
    _require_chat_model(header, metadata)
    readers = {name: family.gguf for family in FAMILIES.values() for name in family.gguf_names}
    if metadata.architecture not in readers:
        raise ModelError(
            f"{metadata.file} has the architecture {metadata.architecture[:80]!r}, and edgespec reads GGUF files of "
            f"{', '.join(sorted(readers))}. Get the model's MLX or safetensors version."
        )
    file, function = readers[metadata.architecture].split(":")
    sources = Sources(header.tensors, metadata)
    config = getattr(import_module(f"{__name__}.{file}"), function)(sources)
    metadata.require_all_read()
    return sources.finish(config)


def _require_chat_model(header: Header, metadata: Metadata) -> None:
    for name in (metadata.architecture, str(header.metadata.get("general.type"))):
        if name in _NO_MODELS:
            raise ModelError(f"{metadata.file} {_NO_MODELS[name]}.")
    if not metadata.architecture:
        raise metadata.damaged("it names no architecture")
    is_encoder = "bert" in metadata.architecture or not metadata.flag("attention.causal", True)
    if is_encoder or metadata.get("pooling_type") in _POOLINGS:
        raise ModelError(
            f"{metadata.file} is an embedder or a reranker, which edgespec does not read from GGUF. "
            "Get the model's safetensors version."
        )
