"""The target's hidden states for the latest positions of one sequence."""

from collections import deque

import mlx.core as mx

from edgespec.models.protocols import FeatureRows, LateRows

WINDOW = 2048


class Features:
    """Rows for the positions from `start` up to `end`: at least the last `window`, where that many were written."""

    def __init__(self, window: int = WINDOW) -> None:
        self.window = window
        self.start = self.end = 0
        self._blocks: deque[FeatureRows] = deque()

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self._blocks)

    def rows_to_come(self, end: int, block: int) -> int:
        """The most rows that it gains up to the position `end`, from blocks of up to `block` rows."""
        return max(0, min(end - self.start, self.window + block) - (self.end - self.start))

    def write(self, position: int, rows: FeatureRows) -> None:
        """Store [n, width] rows from `position` on, in place of any that were there or later."""
        self.rewind(position)
        if position > self.end:
            self._blocks.clear()
            self.start = position
        self._blocks.append(rows)
        self.end = position + rows.shape[0]
        while self.end - self.start - self._blocks[0].shape[0] >= self.window:
            self.start += self._blocks.popleft().shape[0]

    def rewind(self, position: int) -> None:
        """Forget the rows from `position` on."""
        while self._blocks and self.end > position:
            block = self._blocks.pop()
            self.end -= block.shape[0]
            if self.end < position:
                self._blocks.append(block[: position - self.end])
                self.end = position
        if not self._blocks:
            self.start = self.end = min(self.end, position)

    def since(self, position: int) -> mx.array:
        """The rows from `position`, which must be in the window, up to `end`."""
        if not self.start <= position < self.end:
            raise IndexError(f"Position {position} is outside the features kept, {self.start} to {self.end}.")
        blocks, reached = [], self.end
        for block in reversed(self._blocks):
            reached -= block.shape[0]
            blocks.append(block[position - reached :] if reached < position else block)
            if reached <= position:
                break
        return mx.concatenate([block.read() if isinstance(block, LateRows) else block for block in reversed(blocks)])

    def fork(self) -> "Features":
        copy = Features(self.window)
        copy.start, copy.end, copy._blocks = self.start, self.end, self._blocks.copy()
        return copy
