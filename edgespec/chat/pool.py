"""The loaded models of the server, the app or the terminal chat, and changing one for another."""

import gc
import os
import traceback
from collections.abc import Callable
from typing import Any

from edgespec.chat.session import Session, load
from edgespec.drafters.choosing import listed
from edgespec.errors import EdgespecError
from edgespec.models.loading.hub import fetch, read_config, without_downloads
from edgespec.models.loading.presets import default_model, lasting_name
from edgespec.models.loading.progress import Report, ignore
from edgespec.notices import notice

Name = str | os.PathLike[str]
Options = dict[str, Any]  # arguments of `load`

_DEFAULT_DRAFT: Options = {"draft": "auto", "draft_bits": None}  # the options that an open session can change
_FOR_ANY_MODEL = ("auto", "ngram")  # drafters


class ModelPool:
    """Sessions by their models' names. Loading one unloads the rest. docs/python.md describes its members."""

    def __init__(
        self, *, on_unload: Callable[[Session], object] | None = None, load: Callable[..., Session] = load
    ) -> None:
        self.model = ""  # the one that was last loaded, even if it has been unloaded since
        self._on_unload, self._load = on_unload, load
        self._sessions: dict[str, Session] = {}
        self._options: dict[str, Options] = {}  # of every model that has been loaded, the earliest first

    @property
    def session(self) -> Session | None:
        """That of `model`, or None while it is not loaded. Any thread may ask."""
        return self._sessions.get(self.model)

    def add(self, model: str, session: Session, **options: Any) -> None:
        """Take over a session that was loaded with these options."""
        self._sessions[model], self._options[model] = session, options
        self.model = model

    def load(self, model: Name | None = None, *, progress: Report | None = None, **options: Any) -> Session:
        """The session of a model with these options of `edgespec.load`. After an error the pool has its old model."""
        name = default_model() if model is None else lasting_name(os.fspath(model))
        if (session := self._sessions.get(name)) and self._options[name] | _DEFAULT_DRAFT == options | _DEFAULT_DRAFT:
            if options != self._options[name]:
                session.set_draft(options.get("draft", "auto"), draft_bits=options.get("draft_bits"), progress=progress)
                self._options[name] = options
            return session
        if not (replaced := list(self._sessions)):
            return self._open(name, options, progress)
        _check(name, options, progress or ignore)
        self.close()  # first, since the two may not fit in memory together
        try:
            return self._open(name, options, progress)
        except BaseException as error:
            _free_locals(error)
            for old in replaced:
                self._restore(old)
            raise

    def switch(self, model: Name, *, progress: Report | None = None) -> Session:
        """Like `load`, with the options of the pool's first model as far as they suit this one."""
        name = lasting_name(os.fspath(model))
        first, options = next(iter(self._options.items()), (name, {}))
        return self.load(name, progress=progress, **(options if name == first else _carried(options, name, progress)))

    def close(self) -> None:
        """Unload every model, but for one for which `on_unload` raises. The pool can load more afterwards."""
        for name, session in list(self._sessions.items()):
            if self._on_unload:
                self._on_unload(session)
            self._sessions.pop(name).close()

    def _open(self, name: str, options: Options, progress: Report | None) -> Session:
        session = self._load(name, progress=progress, **options)
        self.add(name, session, **options)
        return session

    def _restore(self, name: str) -> None:
        try:
            with without_downloads():
                self._open(name, self._options[name], None)
        except EdgespecError as error:
            notice(f"{name} could not be loaded again: {error}")


def _carried(options: Options, name: str, progress: Report | None) -> Options:
    """An adapter, control vectors and a named drafter suit only one model. A model's own smaller context holds."""
    carried = {key: value for key, value in options.items() if key not in ("adapter", "control_vectors")}
    if drafters := listed(options.get("draft", "auto")):
        carried["draft"] = [drafter for drafter in drafters if drafter in _FOR_ANY_MODEL] or "auto"
    return carried


def _check(name: str, options: Options, progress: Report) -> None:
    read_config(fetch(name, progress, pickled=False))


def _free_locals(error: BaseException | None) -> None:
    """The frames of a load that failed hold the weights that it had read."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()
