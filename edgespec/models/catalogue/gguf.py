"""What can be told of a GGUF model from its header. Nothing is written, and no tokenizer is built."""

import functools
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgespec.models.loading.gguf.header import Header, parts_of, read_header
from edgespec.models.loading.gguf.plan import Plan, plan_of

_KEPT_SUMMARIES = 256  # since a server lists its models often


@dataclass(frozen=True)
class Summary:
    plan: Plan  # with its config and its size in memory
    metadata: dict[str, Any]  # without the vocabulary
    quantization: str  # such as Q4_K_M or F16


def summary_of(file: Path) -> Summary:
    """Raises for a model that edgespec cannot load."""
    return _summary(file, tuple((status.st_size, status.st_ctime_ns) for status in map(Path.stat, parts_of(file))))


@functools.lru_cache(_KEPT_SUMMARIES)
def _summary(file: Path, stamps: object) -> Summary:
    from edgespec.models.loading.gguf.vocabulary import check_vocabulary

    header = read_header(file, vocabulary=False)
    plan = plan_of(header)
    check_vocabulary(header.metadata)
    return Summary(plan, header.metadata, _quantization(header))


def _quantization(header: Header) -> str:
    """The mix that the file states, or else the type of most of its bytes."""
    from gguf import LlamaFileType

    for stated in LlamaFileType:
        if stated == header.metadata.get("general.file_type") and stated != LlamaFileType.GUESSED:
            return stated.name.partition("_")[2]
    sizes = Counter[str]()
    for tensor in header.tensors.values():
        sizes[tensor.type.name] += tensor.nbytes
    return sizes.most_common(1)[0][0]
