"""The loaded model of the server, the app or the terminal chat, and changing it for another."""

import gc
import inspect
import os
import traceback
from collections.abc import Callable
from typing import Any

from edgespec.chat.session import Options, Session, checked_options, load
from edgespec.drafters.choosing import check_drafter
from edgespec.errors import EdgespecError
from edgespec.models.control import read_directions
from edgespec.models.host import mlx_random_kept
from edgespec.models.loading.hub import without_downloads
from edgespec.models.loading.presets import lasting_name, target_and_bits
from edgespec.models.loading.progress import Report, ignore
from edgespec.models.model import check_model, open_model
from edgespec.notices import notice
from edgespec.session.scheduling.worker import Owner

Name = str | os.PathLike[str]  # of a model

_LOAD = inspect.signature(load)
_FOR_ANY_MODEL = ("auto", "ngram")  # drafters


class ModelPool:
    """Holds one session at a time. docs/python.md describes its members."""

    def __init__(
        self,
        session: Session | None = None,
        *,
        load: Callable[[str], Session] | None = None,
        on_unload: Callable[[], object] | None = None,
    ) -> None:
        self.session = session
        self.model = session.model if session else ""  # the last that was loaded, even if it has gone since
        self._load, self._on_unload = load, on_unload
        self._first = session
        self._replaced: Session | None = None  # closed, for a load that has not succeeded
        self._checked: tuple[str, Options] | None = None  # what passed `check` last, until the next `load`

    def check(self, model: Name | None = None, *, progress: Report | None = None, **options: Any) -> None:
        """Download what `load` needs, and refuse whatever can be known to fail it. No weights are read."""
        Owner.of_mlx()
        options, progress = _completed(options), progress or ignore
        name, bits = target_and_bits(model, options["bits"])
        self._checked = None
        folder = check_model(name, bits=bits, beside=0, progress=progress)
        with mlx_random_kept():
            if self._load:  # which has options of its own, so these can only suggest the model's size
                open_model(name, folder, None)
            else:
                for vector in options["control_vectors"]:
                    read_directions(vector)
                target = open_model(name, folder, bits, options["adapter"])
                for drafter in options["draft"]:
                    check_drafter(drafter, target, options["draft_bits"], progress)
        self._checked = name, options

    def load(
        self, model: Name | None = None, *, progress: Report | None = None, restore: bool = True, **options: Any
    ) -> Session:
        """The session of a model with these options of `edgespec.load`."""
        name, options = target_and_bits(model, None)[0], _completed(options)
        is_checked, self._checked = self._checked == (name, options), None
        if (session := self.session) and not session.closed:
            changed = {key for key, value in _completed(session.options).items() if options[key] != value}
            if name == self.model and (self._load or changed <= {"draft", "draft_bits"}):
                if changed and not self._load:
                    session.set_draft(options["draft"], draft_bits=options["draft_bits"], progress=progress)
                return session
            if not is_checked:
                self.check(name, progress=progress, **options)
                self._checked = None
            self.close()  # first, since the two may not fit in memory together
            self._replaced = session
        try:
            return self._open(name, options, progress)
        except BaseException as error:
            _clear_frames(error)
            if restore:
                self.restore()
            raise

    def restore(self) -> None:
        """Bring back the model that was closed for a load that then failed, if there is one."""
        if old := self._replaced:
            gc.collect()
            try:
                with without_downloads():
                    self._open(self.model, old.options, None)
            except EdgespecError as error:
                notice(f"{self.model} could not be loaded again: {error}")

    def options_for(self, model: Name) -> Options:
        """The first model's options, less what suits it alone: an adapter, vectors and a named drafter."""
        options = _completed(self._first.options if self._first else {})
        if self._first and lasting_name(os.fspath(model)) != self._first.model:
            options |= {"adapter": None, "control_vectors": ()}
            if options["draft"]:
                options["draft"] = [drafter for drafter in options["draft"] if drafter in _FOR_ANY_MODEL] or "auto"
        return options

    def switch(self, model: Name, *, progress: Report | None = None) -> Session:
        return self.load(model, progress=progress, **self.options_for(model))

    def close(self) -> None:
        """Unload the model, unless `on_unload` raises. The pool can load another afterwards."""
        if self.session and self._on_unload:
            self._on_unload()
        session, self.session, self._replaced = self.session, None, None
        if session:
            session.close()

    def _open(self, name: str, options: Options, progress: Report | None) -> Session:
        session = self._load(name) if self._load else load(name, progress=progress, **options)
        self.session, self.model, self._first, self._replaced = session, name, self._first or session, None
        return session


def _completed(options: Options) -> Options:
    """All the options of `load`, checked, and spelt as a session records them."""
    bound = _LOAD.bind(**options)
    bound.apply_defaults()
    return checked_options({key: value for key, value in bound.kwargs.items() if key != "progress"})


def _clear_frames(failure: BaseException | None) -> None:
    """They hold the weights that were read before the failure."""
    while failure:
        traceback.clear_frames(failure.__traceback__)
        failure = failure.__context__
