"""The models that a request may name, and its hold on one of them."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from starlette.concurrency import run_in_threadpool

from edgespec.chat.model_kinds import KINDS, LANGUAGE_MODEL
from edgespec.chat.pool import ModelPool
from edgespec.errors import ModelError, UsageError
from edgespec.models.catalogue.local import LocalModel, checkpoints, loadable_ggufs, local_models
from edgespec.models.loading.gguf_names import LATEST
from edgespec.models.loading.gguf_stores import stored_gguf
from edgespec.models.loading.names import full_name
from edgespec.models.loading.ollama import held_name
from edgespec.models.loading.presets import lasting_name
from edgespec.models.loading.stores import cached_names, lm_studio_folders
from edgespec.notices import notice_once
from edgespec.server.failures import Failure, invalid
from edgespec.server.leases import Leases


@dataclass(frozen=True)
class LoadedModel:
    name: str
    kind: str
    weight_bytes: int
    context_length: int
    expires_in: float | None  # seconds, if no other request comes; None for never


class ServedModels:
    """Unless it `switches`, the pool's main model is the only one that is served, and is never unloaded."""

    def __init__(self, pool: ModelPool, leases: Leases, *, switches: bool) -> None:
        self.pool, self._leases, self._switches = pool, leases, switches

    @property
    def folders(self) -> list[Path]:
        """Those of its models that were named by their paths."""
        return [Path(model) for model in self._known() if Path(model).is_absolute()]

    def listed(self) -> dict[str, LocalModel | None]:
        """What a request may name: the main model, the others that are loaded, and then those on disk.

        Each has its description, if listing the disk gave one.
        """
        on_disk = _nameable(local_models()) if self._switches else {}
        return dict.fromkeys(self._known()) | {name: it for name, it in on_disk.items() if self._may_load(it.kind)}

    def loaded(self) -> list[LoadedModel]:
        leases = self._leases
        return [
            LoadedModel(it.name, it.kind, it.model.weight_bytes, it.model.context_length, leases.seconds_left(it))
            for it in self.pool.residents
            if not leases.has_expired(it)
        ]

    async def find(self, name: str, kind: str | None = LANGUAGE_MODEL, *, strict: bool = False) -> str:
        """The model that a request names, or else the main one. It must be of any `kind` that is given.

        If `strict`, the main one stands in for no other. The name is compared, and never opened.
        """
        known = self._known()
        named = next((each for each in known.items() if _compared(name) == _compared(public_name(each[0]))), None)
        named = named or await run_in_threadpool(_named_on_disk, name, known)
        if name and not named and strict:
            message = f"The model {name!r} was not found. `edgespec models` lists them, and `models pull` gets one."
            raise Failure(404, "model_not_found", message, "model")
        found, its_kind = named or (self.pool.model, self.pool.kind)
        if found != self.pool.model and not self._may_load(its_kind):
            raise invalid("model", f"this server answers only with {public_name(self.pool.model)}.")
        if kind and kind != its_kind:
            cause = f"this route takes {_a(kind)}, and {public_name(found)} is {_a(its_kind)}"
            raise invalid("model", f"{cause}. Name one that `edgespec models` lists.")
        if name and not named:
            notice_once(f"A request names a model that is not on disk, so {public_name(found)} answers it.")
        return found

    @asynccontextmanager
    async def using(self, model: str, keep_alive: float | None = None) -> AsyncIterator[Any]:
        """The session of a model that `find` gave, or whatever else its kind loads.

        From now on it is unloaded after `keep_alive` idle seconds, or never if they are negative.
        """
        if not (self._switches or self.pool.session):
            raise UsageError("This session is closed. Load the model again.")
        with self._leases.lease(model, keep_alive if self._switches else None) as loading:
            yield loading.result() if loading.done() else await asyncio.wrap_future(loading)

    def unload(self, model: str) -> None:
        """Unload a model as soon as it is idle."""
        if self._switches and (resident := self.pool.residents.get(model)):
            if resident.is_split:
                raise invalid("keep_alive", f"{public_name(model)} is split over ranks, so it cannot be unloaded.")
            resident.keep_alive = 0
            self._leases.poll()

    def _may_load(self, kind: str) -> bool:
        return self._switches and not (kind == LANGUAGE_MODEL and self.pool.split)

    def _known(self) -> dict[str, str]:
        """The kinds of the main model, which is first, and of the others that are loaded."""
        return {self.pool.model: self.pool.kind} | {resident.name: resident.kind for resident in self.pool.residents}


def public_name(model: str) -> str:
    """A Hub id, or a path's last name: clients learn nothing of this machine's paths."""
    return Path(model).name if Path(model).is_absolute() else model


def has_owner_or_tag(name: str) -> bool:
    return bool(re.match("[^/:]+[/:]", name))


def _compared(name: str) -> str:
    return name.removesuffix(LATEST).lower()


def _a(kind: str) -> str:
    return "a language model" if kind == LANGUAGE_MODEL else f"{'an' if kind[0] in 'aeiou' else 'a'} {kind}"


def _nameable(on_disk: list[LocalModel]) -> dict[str, LocalModel]:
    """The models that a request may name, by their names."""
    kinds = (LANGUAGE_MODEL, *(kind.name for kind in KINDS))
    return {it.name: it for it in on_disk if it.kind in kinds and not Path(it.name).is_absolute()}


def _named_on_disk(name: str, known: dict[str, str]) -> tuple[str, str] | None:
    """A model and its kind. A name that is `known`, or not here, is spared the reading of every model's files."""
    whole, repositories = full_name(name), (*cached_names(), *lm_studio_folders())
    if whole not in repositories:
        whole = held_name(whole) or whole  # since nothing is downloaded, a bare owner/name may be Ollama's too
    is_gguf = _is_listed_gguf(whole)
    if not (is_gguf or whole in repositories):
        return None
    if (path := lasting_name(whole)) != whole:  # which loading would take in its place
        if path not in known:
            raise invalid("model", f"{whole} is also a folder or a file where the server runs. Start it elsewhere.")
        whole = path
    if whole in known or is_gguf:
        return whole, known.get(whole, LANGUAGE_MODEL)
    local = _nameable(checkpoints()).get(whole)
    return (whole, local.kind) if local else None


def _is_listed_gguf(name: str) -> bool:
    with suppress(ModelError):
        stored = None if Path(name).is_absolute() else stored_gguf(name)
        return any(loadable_ggufs([stored] if stored else []))
    return False
