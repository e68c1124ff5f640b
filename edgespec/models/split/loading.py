"""Loading a model over the ranks. All take the same steps, and then rank 0 has the model and the others follow it."""

import contextlib
import platform
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn, cast

import psutil

from edgespec.errors import InputError, ModelError, RankError, loading
from edgespec.models.backends import current_backend
from edgespec.models.loading.progress import Progress, Report
from edgespec.models.machine import WiredMemory, total_memory, usable_memory
from edgespec.models.memory import cache_room
from edgespec.models.model import REMEDY, Model, folder_with_weights, load_model
from edgespec.models.patches.stage import Stage
from edgespec.models.protocols import Segment, StageRunner
from edgespec.models.split import matching, sharing
from edgespec.models.split.cache import Ranks
from edgespec.models.split.commands import Commands
from edgespec.models.split.follower import Follower
from edgespec.models.split.ring import RELAUNCH, Ring, RingClosedError
from edgespec.models.split.runner import SplitRunner
from edgespec.models.split.segments import SegmentMap
from edgespec.notices import collected_notices, notice


def load_split(name: str, *, wire_memory: bool, progress: Report, **options: Any) -> Model:
    """`options` are those of `load_model`. On a rank after the first it raises SystemExit, once the ring has ended."""
    ring = Ring.for_model()
    if ring.rank:
        follow(ring, lambda: _serve(ring, name, options, wire_memory))
    try:
        return _lead(ring, name, options, progress)
    except BaseException:
        ring.close()
        raise


def follow(ring: Ring, work: Callable[[], object]) -> NoReturn:
    """Do the work of a rank after the first. Rank 0 is told how it ends, and only its own loss is raised here."""
    try:
        work()
    except RingClosedError:
        ring.close()
    except InputError as error:
        ring.close(ModelError(f"On rank {ring.rank}: {error}"))
    except Exception as error:
        ring.fail(error)
    finally:
        ring.close(RankError(f"Rank {ring.rank} was stopped. {RELAUNCH}", ring.rank))  # unless it has ended already
    if isinstance(ring.failure, RankError) and ring.failure.rank == 0:
        raise ring.failure
    raise SystemExit(0)  # even after a failure, or mlx.launch would kill rank 0 before that has said why


def _lead(ring: Ring, name: str, options: dict[str, Any], progress: Report) -> Model:
    def watched(step: Progress) -> None:
        ring.require_open()  # so that another rank's failure does not wait for a long download
        progress(step)

    model, shares, reports = _load_stage(ring, name, options, watched)
    ratios = [sharing.cache_ratio(report["prices"], reports[0]["prices"]) for report in reports]
    ranks = Ranks(
        commands=Commands(ring),
        layers=[share.layers for share in shares],
        segments=SegmentMap([[Segment(*each) for each in report["segments"]] for report in reports]),
        trimmable=all(report["trimmable"] for report in reports),
        keeps_rows=all(report["keeps_rows"] for report in reports),
        cache_ratio=sum(ratios),
    )
    runner = SplitRunner(
        cast(StageRunner, model.runner),
        ranks,
        pads=any(report["pads"] for report in reports),
        cache_bytes=int(min(report["room"] / ratio for report, ratio in zip(reports, ratios, strict=True) if ratio)),
    )
    numerics, machines = model.numerics, [report["machine"] for report in reports]
    if sentence := matching.unlike_ranks(machines):
        notice(sentence)
        numerics = (*numerics, machines, ranks.layers)
    return replace(model, runner=runner, split=runner, trimmable=ranks.trimmable, numerics=numerics)


def _serve(ring: Ring, name: str, options: dict[str, Any], wire_memory: bool) -> None:
    model = _load_stage(ring, name, options, lambda step: ring.require_open())[0]
    wired = WiredMemory(enabled=wire_memory)  # which holds for as long as it lives
    wired.hold()
    try:
        Follower(model, ring).follow()
    except InputError as error:  # by now no fault of the model's or the user's
        ring.fail(error)


def _load_stage(
    ring: Ring, name: str, options: dict[str, Any], progress: Report
) -> tuple[Model, list[sharing.Share], list[dict[str, Any]]]:
    """This rank's stage, every rank's share, and what each reports of its own stage."""
    with _notices_said_by_first_rank(ring):
        matching.require_same(ring, matching.software(), "Install the same on every machine.")
        folder = folder_with_weights(name, "model", progress)
        facts = matching.model_facts(name, folder, options, progress)
        matching.require_same(ring, facts, "Give every rank the same model and options.")
        own = platform.node(), psutil.boot_time()  # two Macs may well have one name
        hosts, memories = zip(*ring.gather((own, total_memory())), strict=True)
        memories = tuple(memory // hosts.count(host) for host, memory in zip(hosts, memories, strict=True))
        with loading(name, REMEDY):
            planned = None if ring.rank else sharing.share_layers(name, folder, options["bits"], memories)
        shares = [sharing.Share(*share) for share in ring.gather(planned)[0]]
        if ring.rank == 0:
            notice(sharing.describe(shares, [host for host, _ in hosts]))
        stage = Stage(shares[ring.rank].layers, shares[ring.rank].nbytes, ring.gather)
        model = load_model(name, stage=stage, progress=progress, **options)
    here = [share.nbytes for share, host in zip(shares, hosts, strict=True) if host == hosts[ring.rank]]
    return model, shares, ring.gather(_report(model, here))


def _report(model: Model, weights_here: list[int]) -> dict[str, Any]:
    """`weights_here` are the bytes of each rank on this machine."""
    cache = cast(StageRunner, model.runner).new_cache()
    return {
        "segments": cache.segments,
        "trimmable": cache.trimmable,
        "keeps_rows": cache.keeps_rows,
        "pads": model.runner.pads,
        "prices": sharing.cache_prices(cache, model.max_context),
        "room": cache_room(usable_memory(), sum(weights_here)) / len(weights_here),
        "machine": repr((current_backend().numerics, current_backend().instruction_set)),
    }


@contextlib.contextmanager
def _notices_said_by_first_rank(ring: Ring) -> Iterator[None]:
    """mlx.launch shows every rank's output, and most notices would come from all of them."""
    with collected_notices(quietly=ring.rank > 0) as own:
        yield
    said, *others = ring.gather(own)
    for rank, sentences in enumerate(others if ring.rank == 0 else (), 1):
        for sentence in [sentence for sentence in sentences if sentence not in said]:
            said.append(sentence)
            notice(f"On rank {rank}: {sentence}")
