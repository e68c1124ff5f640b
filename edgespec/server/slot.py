"""The one model that is loaded, and changing it for another between requests."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from pathlib import Path

from starlette.concurrency import run_in_threadpool

from edgespec.chat.session import Session
from edgespec.models.catalogue.local import local_models
from edgespec.models.loading.hub import without_downloads
from edgespec.models.loading.names import full_name
from edgespec.models.loading.stores import cached_names, lm_studio_folders
from edgespec.server.failures import invalid
from edgespec.session.scheduling.worker import Dispatcher, Worker

Load = Callable[[str], Session]


class Slot:
    """Without `load` the session is only borrowed, and is never closed or changed."""

    def __init__(self, session: Session, worker: Worker | Dispatcher, load: Load | None) -> None:
        self.session: Session | None = session  # None during a change, and after one that failed
        self.model = self._first = session.model
        self._worker, self._load = worker, load
        self._turn = asyncio.Lock()  # first come, first served, so a change is not put off for ever
        self._users = 0
        self._idle = asyncio.Event()
        self._idle.set()
        self._change: Future[None] | None = None

    @property
    def folders(self) -> list[Path]:
        """Those of its models that were named by their paths."""
        return [Path(model) for model in (self.model, self._first) if Path(model).is_absolute()]

    def models(self) -> list[str]:
        """What a request may name, the loaded model first."""
        others = [self._first, *_on_disk()] if self._load else []
        return list(dict.fromkeys([self.model, *others]))

    async def find(self, name: str) -> str | None:
        """The model that a request names, or None for whichever is loaded. The name is compared, and never opened."""
        for model in (self.model, self._first):
            if name.lower() == public_name(model).lower():
                return model
        found = await run_in_threadpool(_named_on_disk, name)
        if found not in (None, self.model) and not self._load:
            raise invalid("model", f"this server answers only with {public_name(self.model)}.")
        return found

    @asynccontextmanager
    async def using(self, model: str | None) -> AsyncIterator[Session]:
        async with self._turn:
            if self._change and not self._change.done():  # its request has gone, but a load cannot be taken back
                await asyncio.wait([asyncio.wrap_future(self._change)])
            if self.session is None or model not in (None, self.model):
                await self._idle.wait()
                self._change = self._worker.call(self._replace, model or self.model)
                await asyncio.shield(asyncio.wrap_future(self._change))
            assert self.session is not None
            session = self.session
            self._users += 1
            self._idle.clear()
        try:
            yield session
        finally:
            self._users -= 1
            if not self._users:
                self._idle.set()

    def close(self) -> None:
        """On the worker's thread: close a session that was loaded here."""
        if self._change:
            self._unload()

    def _replace(self, model: str) -> None:
        """The old model goes first, since the two may not fit in memory together."""
        assert self._load is not None
        self._unload()
        with without_downloads():  # not even of a drafter
            self.session, self.model = self._load(model), model

    def _unload(self) -> None:
        session, self.session = self.session, None
        if session:
            session.close()


def public_name(model: str) -> str:
    """A Hub id, or a folder's last name: clients learn nothing of this machine's paths."""
    return Path(model).name if Path(model).is_absolute() else model


def _on_disk() -> list[str]:
    return [model.name for model in local_models() if model.kind == "model" and not Path(model.name).is_absolute()]


def _named_on_disk(name: str) -> str | None:
    """Most requests name no model that is here, and are spared the reading of every model's files."""
    whole = full_name(name)
    return whole if whole in (*cached_names(), *lm_studio_folders()) and whole in _on_disk() else None
