"""One stage's part of a pass, which is the same on every rank."""

from collections.abc import Sequence

import mlx.core as mx

from edgespec.models.protocols import Rows, StageRunner

HIDDEN = "hidden"  # the name of the residual stream in a frame


def tap_name(tap: int) -> str:
    return f"tap.{tap}"


def are_rows(array: mx.array | None, shape: tuple[int, ...]) -> bool:
    """Whether another rank has sent floats of this shape."""
    return array is not None and array.shape == shape and mx.issubdtype(array.dtype, mx.floating)


def run_stage(
    runner: StageRunner, layers: range, batch: Sequence[Rows], taps: Sequence[int], *, hands_on: bool
) -> dict[str, mx.array]:
    """The taps that lie in these layers, and the residual stream after them if it `hands_on`."""
    own = sorted({tap for tap in taps if tap - 1 in layers or tap == layers.start == 0})
    output = runner.run(batch, own, hands_on=hands_on)
    arrays = {} if output.hidden is None else {HIDDEN: output.hidden}
    if isinstance(output.features, mx.array):
        arrays |= zip(map(tap_name, own), mx.split(output.features, len(own), axis=1), strict=True)
    return arrays
