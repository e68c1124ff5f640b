"""A loaded target with its drafters and its scheduler. It knows token ids, and no words."""

import gc
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Protocol

import mlx.core as mx

from edgespec import limits
from edgespec.drafters.choosing import DraftChoice, load_drafters
from edgespec.errors import UsageError
from edgespec.interrupts import uninterrupted
from edgespec.mlx_kernels import prepare
from edgespec.models.host import mlx_random_kept
from edgespec.models.loading.progress import Report
from edgespec.models.machine import WiredMemory, usable_memory
from edgespec.models.model import Model
from edgespec.session.decoder import Results
from edgespec.session.request import Request
from edgespec.session.scheduling.jobs import Job, Ticket
from edgespec.session.scheduling.scheduler import Scheduler
from edgespec.session.scheduling.worker import Owner
from edgespec.session.state import SequenceState

_SAVE_COSTS_EVERY = 2.0  # seconds
_CACHE_SHARE = 0.6  # of the memory that the weights leave: the most for all caches
_PREFIX_SHARE = 0.2  # of the same, for the prefix cache, unless the caller says
_HANDOVER = threading.Lock()


class Holder(Protocol):
    """A chat or a `Sequence`, which keeps a state from one reply to the next."""

    def require_idle(self, action: str) -> SequenceState: ...

    def close(self) -> None: ...


class Engine:
    def __init__(self, model: Model, *, prefix_cache_bytes: int | None = None, wire_memory: bool = False) -> None:
        self._owner = Owner.of_mlx()
        self._owner.engines.add(self)
        spare = max(0, usable_memory() - mx.get_active_memory())
        prefix_bytes = int(spare * _PREFIX_SHARE) if prefix_cache_bytes is None else prefix_cache_bytes
        cache_bytes = max(int(spare * _CACHE_SHARE), prefix_bytes)
        scheduler = Scheduler(model, cache_bytes=cache_bytes, prefix_cache_bytes=prefix_bytes)
        self._loaded: tuple[Model, Scheduler] | None = model, scheduler
        self._holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self._wired = WiredMemory(enabled=wire_memory)
        self._costs_saved = time.monotonic()
        prepare(model.backend.name)

    # From any thread

    @property
    def model(self) -> Model:
        return self._open()[0]

    @property
    def scheduler(self) -> Scheduler:
        return self._open()[1]

    @property
    def closed(self) -> bool:
        return self._loaded is None

    @property
    def busy(self) -> bool:
        return not self.closed and self.scheduler.busy

    @property
    def on_own_thread(self) -> bool:
        return self._owner.is_current

    def check_thread(self) -> None:
        """Refuse a direct call from any thread but the owner. If that has ended, this one takes its place."""
        if self._owner.is_current:
            return
        Owner.refuse_forked_child()
        with _HANDOVER:
            if self._owner.thread.is_alive():
                raise UsageError(
                    f"This session belongs to the thread {self._owner.thread.name!r}. "
                    "Load it on an edgespec.Worker, and use Session.submit or Worker.call from other threads."
                )
            self._owner = Owner.of_mlx()
            self._owner.engines.add(self)

    def check_usable(self) -> None:
        self._open()
        self.check_thread()

    def submit(self, ticket: Ticket) -> Job:
        self._require_stepper()
        self.scheduler.submit(ticket)
        self._owner.wake.set()
        return Job(ticket, self._step_if_owner)

    # From the owner's thread

    @uninterrupted()
    def step(self, held: Sequence[SequenceState] = ()) -> Results:
        """One round, for the submitted requests and for the sequences given."""
        self.check_thread()
        self._wired.hold()
        results = self.scheduler.step(held)
        if all(state.finished for state in held):
            self.rest()
        return results

    @uninterrupted()
    def settle(self) -> None:
        self.check_thread()
        self.scheduler.decoder.settle()

    def rest(self) -> None:
        """A reply has ended. If no other is running, let go of what only work needs."""
        if self.closed or self.busy:
            return
        self._wired.release()
        if time.monotonic() > self._costs_saved + _SAVE_COSTS_EVERY:
            self.scheduler.decoder.pacer.save()
            self._costs_saved = time.monotonic()

    def new_state(self, request: Request) -> SequenceState:
        self.check_thread()
        return SequenceState(self.model, self.scheduler.drafters, request)

    def hold(self, holder: Holder, state: SequenceState) -> None:
        if len(self._holders) >= limits.LIVE_SEQUENCES:
            gc.collect()
        if len(self._holders) >= limits.LIVE_SEQUENCES:
            raise UsageError(f"A session holds at most {limits.LIVE_SEQUENCES} sequences and chats. Close one first.")
        self._holders.add(holder)
        self.scheduler.sources.add(state)

    @uninterrupted()
    def release(self, holder: Holder, state: SequenceState, *, keep: bool) -> None:
        """With `keep`, what the sequence computed goes to the prefix cache."""
        self.settle()
        self._holders.discard(holder)
        self.scheduler.sources.discard(state)
        if keep:
            self.scheduler.retire(state)

    def set_draft(self, draft: DraftChoice, bits: int | None, progress: Report) -> None:
        self.check_thread()
        for holder in self._holders:
            holder.require_idle("change drafters")
        with mlx_random_kept():
            drafters = load_drafters(draft, self.model, bits, progress)
        if self.scheduler.drafters:
            self.scheduler.decoder.pacer.save()
        self.scheduler.use(drafters)
        _free_memory()

    def cancel_jobs(self) -> None:
        if not self.closed:
            self.scheduler.cancel_all()
            self.drop_cancelled_jobs()

    @uninterrupted()
    def drop_cancelled_jobs(self) -> None:
        if not self.closed:
            self.scheduler.drop_cancelled()
            self.rest()

    def close(self) -> None:
        if self.closed:
            return
        self.check_thread()
        self.scheduler.close()
        for holder in list(self._holders):
            holder.close()
        self.scheduler.decoder.pacer.save()
        self._loaded = None
        _free_memory()
        self._wired.release()

    def _open(self) -> tuple[Model, Scheduler]:
        if (loaded := self._loaded) is None:
            raise UsageError("This session is closed. Load the model again.")
        return loaded

    def _require_stepper(self) -> None:
        """A job needs a thread that runs its rounds: a worker, or else the caller's own."""
        Owner.refuse_forked_child()
        if not self._owner.has_worker:
            self.check_thread()

    def _step_if_owner(self) -> bool:
        self._require_stepper()
        if self.on_own_thread:
            self.step()
        return self.on_own_thread


def _free_memory() -> None:
    mx.synchronize()
    gc.collect()  # a model's modules refer to each other
    mx.clear_cache()
