"""Rolling a recurrent layer back to the middle of a round, by replaying only its recurrence."""

import mlx.core as mx
from mlx_lm.models import ssm

from edgespec.models.caches.stores import Size, SnapshotStore
from edgespec.models.patches.recurrence import RULES, TapedCache
from edgespec.models.protocols import Arrays


class RecurrentStore(SnapshotStore):
    keeps_rows = True

    def __init__(self, slots: int) -> None:
        super().__init__(TapedCache(slots))

    def measure(self, length: int) -> Size:
        size = super().measure(length)
        if size.state and (update := self.handle.tape.update):
            rule, arguments, _ = update
            row = sum(arguments[place].nbytes // arguments[place].shape[1] for place in RULES[rule])
            row *= 3 if rule is ssm.ssm_update else 1  # its time steps are a slice of the layer's whole projection
            size = size._replace(pass_row=size.pass_row + row)
        return size

    def restore(self, saved: Arrays, length: int, rows: int) -> None:
        if not rows:
            self.load(saved, length)
            return
        tape = self.handle.tape
        self.handle[0] = mx.contiguous(tape.convolved[:, rows : rows + self.handle[0].shape[1]])
        if tape.update:
            rule, arguments, options = tape.update
            kept = [each[:, :rows] if place in RULES[rule] else each for place, each in enumerate(arguments)]
            self.handle[1] = rule(*kept, **options)[1]
