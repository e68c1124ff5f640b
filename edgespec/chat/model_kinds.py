"""What a model pool can hold: sessions, and one line of `KINDS` for each other kind of model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from edgespec.chat.embedding import load_embedder, load_reranker
from edgespec.chat.session import Options
from edgespec.models.encoders.model import check_encoder
from edgespec.models.loading.hub import fetch
from edgespec.models.loading.kinds import declared_kind
from edgespec.models.loading.progress import Report
from edgespec.models.loading.recognising import KindName

LANGUAGE_MODEL = "model"  # the kind of a session


class Pooled(Protocol):
    """A loaded model. Any thread may read its properties.

    Like a session's engine, it joins the memory account as a `Tenant`, and takes its turns on its thread as `Served`.
    """

    @property
    def closed(self) -> bool: ...

    @property
    def busy(self) -> bool:
        """Whether it has work that waits or runs."""

    @property
    def context_length(self) -> int: ...

    @property
    def weight_bytes(self) -> int: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Kind:
    name: str  # as in `LocalModel.kind`
    recognises: Callable[[Path], bool]  # a model's folder
    check: Callable[[str, Path], int]  # refuses what cannot load, reads no weights, and returns their bytes
    load: Callable[..., Pooled]  # takes a name and `progress=`


@dataclass(frozen=True)
class CheckedModel:
    """A model that has passed `ModelPool.check`, with these options."""

    name: str
    options: Options
    weight_bytes: int  # an estimate, with its drafters'
    kind: Kind | None = None  # None for a language model


def _encoder_kind(kind: KindName, load: Callable[..., Pooled]) -> Kind:
    def check(name: str, folder: Path) -> int:
        return check_encoder(name, folder, kind)

    return Kind(kind, lambda folder: declared_kind(folder) == kind, check, load)


KINDS = [_encoder_kind("embedder", load_embedder), _encoder_kind("reranker", load_reranker)]


def kind_of(name: str, progress: Report) -> Kind | None:
    """None for a language model, and for anything unknown, which loading it as one refuses."""
    folder = fetch(name, progress, pickled=False)
    return next((kind for kind in KINDS if kind.recognises(folder)), None)
