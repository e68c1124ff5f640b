"""Rows from another rank are refused unless they fit the pass. A real ring would end at the first, so this is none."""

import contextlib
from unittest import mock

import mlx.core as mx
import pytest

from edgespec import RankError
from edgespec.models.loading.progress import ignore
from edgespec.models.model import load_model
from edgespec.models.patches.stage import Stage
from edgespec.models.protocols import Rows
from edgespec.models.split.cache import Ranks
from edgespec.models.split.commands import Commands
from edgespec.models.split.follower import Follower
from edgespec.models.split.frames import Frame
from edgespec.models.split.runner import SplitRunner

LAYERS = [range(1), range(1, 2)]
SPOILERS = (
    lambda rows: rows[1:],
    lambda rows: rows[:, 1:],
    lambda rows: rows.astype(mx.int32),
)


def ring_of(rank):
    return mock.Mock(rank=rank, size=2, working=contextlib.nullcontext, reject=mock.Mock(side_effect=RankError("No")))


@pytest.fixture
def run(tiny):
    """A pass over two stages. The array of this `name` is spoiled on its way `to` a rank."""
    first, second = (load_model(str(tiny()), stage=Stage(each), progress=ignore) for each in LAYERS)

    def run(to, name, spoil):
        def sent_by(rank):
            frame = rings[rank].send.call_args.args[0]
            return frame if rank == to else Frame(frame.info, {**frame.arrays, name: spoil(frame.arrays[name])})

        def reply():
            rings[1].receive.side_effect = [sent_by(0), EOFError]
            with contextlib.suppress(EOFError):
                Follower(second, rings[1]).follow()
            return sent_by(1)

        rings = ring_of(0), ring_of(1)
        rings[0].receive = reply
        ranks = Ranks(
            commands=Commands(rings[0]), layers=LAYERS, segments=None, trimmable=True, keeps_rows=True, cache_ratio=2
        )
        runner = SplitRunner(first.runner, ranks, pads=False, cache_bytes=0)
        return runner.run([Rows(mx.arange(3), runner.new_cache(), 1)], [2])

    return run


@pytest.mark.parametrize(("to", "name"), [(1, "hidden"), (0, "hidden"), (0, "tap.2")])
def test_rows_of_another_shape_or_type_are_refused(run, to, name):
    assert len(run(to, name, lambda rows: rows).logits) == 1
    for spoil in SPOILERS:
        with pytest.raises(RankError):
            run(to, name, spoil)
