"""The models that a request may name, and the turns that requests take while the pool changes its model."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from pathlib import Path

from starlette.concurrency import run_in_threadpool

from edgespec.chat.pool import ModelPool
from edgespec.chat.session import Session
from edgespec.models.catalogue.local import local_models
from edgespec.models.loading.hub import without_downloads
from edgespec.models.loading.names import full_name
from edgespec.models.loading.stores import cached_names, lm_studio_folders
from edgespec.server.failures import invalid
from edgespec.session.scheduling.worker import Dispatcher, Worker


class ServedModels:
    """Unless it `switches`, the pool's model is the only one that is served."""

    def __init__(
        self, pool: ModelPool, worker: Worker | Dispatcher, log: Callable[[str], None], *, switches: bool
    ) -> None:
        self.pool, self._first = pool, pool.model
        self._worker, self._log, self._switches = worker, log, switches
        self._turn = asyncio.Lock()  # first come, first served, so a change is not put off for ever
        self._users = 0
        self._idle = asyncio.Event()
        self._idle.set()
        self._change: Future[None] | None = None
        self._checked = ""  # the model that waits for its turn, so that its many requests cost one check

    @property
    def folders(self) -> list[Path]:
        """Those of its models that were named by their paths."""
        return [Path(model) for model in (self.pool.model, self._first) if Path(model).is_absolute()]

    def names(self) -> list[str]:
        """What a request may name, the loaded model first."""
        others = [self._first, *_on_disk()] if self._switches else []
        return list(dict.fromkeys([self.pool.model, *others]))

    async def find(self, name: str) -> str | None:
        """The model that a request names, or None for whichever is loaded. The name is compared, and never opened."""
        for model in (self.pool.model, self._first):
            if name.lower() == public_name(model).lower():
                return model
        found = await run_in_threadpool(_named_on_disk, name)
        if found not in (None, self.pool.model) and not self._switches:
            raise invalid("model", f"this server answers only with {public_name(self.pool.model)}.")
        return found

    @asynccontextmanager
    async def using(self, model: str | None) -> AsyncIterator[Session]:
        if model and model != self.pool.model:  # before its turn, so that one that is refused holds up no other
            await asyncio.wrap_future(self._worker.call(self._check, model))
        async with self._turn:
            if self._change and not self._change.done():  # its request has gone, but a load cannot be taken back
                await asyncio.wait([asyncio.wrap_future(self._change)])
            if self.pool.session is None or model not in (None, self.pool.model):
                await self._idle.wait()
                self._change = self._worker.call(self._switch, model or self.pool.model)
                await asyncio.shield(asyncio.wrap_future(self._change))
            session = self.pool.session
            assert session
            self._users += 1
            self._idle.clear()
        try:
            yield session
        finally:
            self._users -= 1
            if not self._users:
                self._idle.set()

    def _check(self, model: str) -> None:
        if model != self._checked:
            with without_downloads():
                self.pool.check(model, **self.pool.options_for(model))
            self._checked = model

    def _switch(self, model: str) -> None:
        self._log(f"Loading {model}.")
        self._checked = ""
        with without_downloads():  # not even of a drafter
            self.pool.switch(model)


def public_name(model: str) -> str:
    """A Hub id, or a folder's last name: clients learn nothing of this machine's paths."""
    return Path(model).name if Path(model).is_absolute() else model


def _on_disk() -> list[str]:
    return [model.name for model in local_models() if model.kind == "model" and not Path(model.name).is_absolute()]


def _named_on_disk(name: str) -> str | None:
    """Most requests name no model that is here, and are spared the reading of every model's files."""
    whole = full_name(name)
    return whole if whole in (*cached_names(), *lm_studio_folders()) and whole in _on_disk() else None
