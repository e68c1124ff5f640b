"""The loaded models of the server, the app or the terminal chat, and changing one for another."""

import gc
import os
import traceback
from collections.abc import Callable
from typing import Any

from edgespec.chat.session import Session, check_options, load
from edgespec.drafters.choosing import check_drafters, listed
from edgespec.errors import EdgespecError
from edgespec.models.control import listed_vectors, read_directions
from edgespec.models.loading.hub import without_downloads
from edgespec.models.loading.presets import lasting_name, target_and_bits
from edgespec.models.loading.progress import Report, ignore
from edgespec.models.model import check_target
from edgespec.notices import notice

Options = dict[str, Any]  # arguments of `load`

_DEFAULT_DRAFT: Options = {"draft": "auto", "draft_bits": None}  # the options that an open session can change
_FOR_ANY_MODEL = ("auto", "ngram")  # drafters


class ModelPool:
    """Sessions by their models' names. Loading one unloads the rest. docs/python.md describes its members."""

    def __init__(
        self,
        session: Session | None = None,
        *,
        load: Callable[[str], Session] | None = None,
        on_unload: Callable[[], object] | None = None,
    ) -> None:
        self.model = session.model if session else ""  # the last that was loaded, even if it has gone since
        self._load, self._on_unload = load, on_unload
        self._sessions = {self.model: session} if session else {}
        # Of every model that has been loaded, the earliest first. Of a given session's, only the bits bear on a fit.
        self._options: dict[str, Options] = {self.model: {"bits": session.bits}} if session else {}

    @property
    def session(self) -> Session | None:
        """That of `model`, or None while it is not loaded. Any thread may ask."""
        return self._sessions.get(self.model)

    def load(
        self, model: str | os.PathLike[str] | None = None, *, progress: Report | None = None, **options: Any
    ) -> Session:
        """The session of a model with these options of `edgespec.load`. After an error the pool has its old model."""
        name, bits = target_and_bits(model, options.get("bits"))
        options = _DEFAULT_DRAFT | options
        if (session := self._sessions.get(name)) and self._options[name] | _DEFAULT_DRAFT == options | _DEFAULT_DRAFT:
            if options != _DEFAULT_DRAFT | self._options[name]:
                session.set_draft(options["draft"], draft_bits=options["draft_bits"], progress=progress)
                self._options[name] = options
            return session
        if replaced := set(self._sessions):
            _check(name, bits, options, progress or ignore)
        try:
            self.close()  # first, since the two may not fit in memory together
            return self._open(name, options, progress)
        except BaseException as error:
            for old in replaced - self._sessions.keys():
                self._restore(old, error)
            raise

    def switch(self, model: str | os.PathLike[str], *, progress: Report | None = None) -> Session:
        """Load with the first model's options, less what suits it alone: an adapter, vectors and a named drafter."""
        first, options = next(iter(self._options.items()), ("", {}))
        if lasting_name(os.fspath(model)) != first:
            options = {key: value for key, value in options.items() if key not in ("adapter", "control_vectors")}
            if drafters := listed(options.get("draft", "auto")):
                options["draft"] = [drafter for drafter in drafters if drafter in _FOR_ANY_MODEL] or "auto"
        return self.load(model, progress=progress, **options)

    def close(self) -> None:
        """Unload every model, unless `on_unload` raises. The pool can load another afterwards."""
        for name in list(self._sessions):
            if self._on_unload:
                self._on_unload()
            self._sessions.pop(name).close()

    def _open(self, name: str, options: Options, progress: Report | None) -> Session:
        session = self._load(name) if self._load else load(name, progress=progress, **options)
        self._sessions[name], self._options[name], self.model = session, options, name
        return session

    def _restore(self, name: str, failure: BaseException | None) -> None:
        while failure:  # its frames hold the weights that were read before it
            traceback.clear_frames(failure.__traceback__)
            failure = failure.__context__
        gc.collect()
        try:
            with without_downloads():
                self._open(name, self._options[name], None)
        except EdgespecError as error:
            notice(f"{name} could not be loaded again: {error}")


def _check(name: str, bits: int | None, options: Options, progress: Report) -> None:
    """Download what a load needs, and refuse whatever can be known to fail it. No weights are read."""
    given = map(options.get, ("draft_bits", "kv_bits", "context", "prefix_cache_bytes", "exact"))
    check_options(options["draft"], *given)
    for vector in listed_vectors(options.get("control_vectors")):
        read_directions(vector)
    target = check_target(name, bits=bits, adapter=options.get("adapter"), progress=progress)
    check_drafters(options["draft"], target, options["draft_bits"], progress)
