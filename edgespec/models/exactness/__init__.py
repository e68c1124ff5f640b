"""Whether a model runs with exact rows on this machine, and by which methods. See docs/exact.md."""

from dataclasses import replace

from mlx import nn

from edgespec.errors import ModelError
from edgespec.mlx_kernels.exact.plan import Plan
from edgespec.models.caches.layered import Layout
from edgespec.models.caches.stores import SnapshotStore, Store, UnpackingStore
from edgespec.models.exactness.checks import Step
from edgespec.models.exactness.finding import Finding, remembered_finding
from edgespec.models.patches.attention import attend_by_plan
from edgespec.models.patches.exact_layers import follow_plans, uncovered_layer
from edgespec.models.patches.stage import WHOLE, Stage, own_layers
from edgespec.models.protocols import Runner
from edgespec.models.runners.stock import StockRunner
from edgespec.notices import notice

_RISK = "a drafter or a batch can change a token"


def exact_runner(
    name: str, layout: Layout, *, wanted: bool | None, weights: object, context: int, step: Step, stage: Stage = WHOLE
) -> tuple[Runner, Finding] | None:
    """None if the fast path is to run. Each stage is checked on its own rank, and rows are exact on all or on none.

    `weights` names the model's content, `context` is its most tokens, and `step` hears of a check's progress.
    """
    found = _own_exact_runner(name, layout, wanted, (weights, stage.layers) if stage.layers else weights, context, step)
    if not stage.everywhere(found) or not found:
        return None
    runner, finding = found
    methods: dict[str, str] = {}
    for start, own in stage.gather([own_layers(layout.module).start, finding.methods]):
        # A shape keeps its own name if all ranks agree, so that a cache serves one machine and a split alike.
        methods |= {
            shape if methods.get(shape, how) == how else f"{shape} from {start}": how for shape, how in own.items()
        }
    return runner, replace(finding, methods=methods)


def _own_exact_runner(
    name: str, layout: Layout, wanted: bool | None, weights: object, context: int, step: Step
) -> tuple[Runner, Finding] | None:
    if wanted is False or (wanted is None and not layout.backend.weighs_exactness):
        return None
    stock = StockRunner(layout)
    stores = stock.new_cache().stores
    if any(isinstance(store, UnpackingStore) for store in stores):
        cost = "Exact rows must unpack a quantized cache at each step"
        if not wanted:
            notice(f"{cost}, so they are off and {_RISK}; --exact turns them on.")
            return None
        notice(f"{cost}, which costs time.")
    if problem := _uncovered(layout.module, stores):
        _give_up(name, problem, wanted)
        return None

    attend_by_plan(layout.module)
    undo = follow_plans(layout.module)
    finding = remembered_finding(
        name, stock, layout.backend, weights=weights, context=context, insist=bool(wanted), step=step
    )
    if finding.problem:
        _give_up(name, finding.problem, wanted)
    elif wanted or finding.is_affordable:
        return stock.following(Plan(finding.methods)), finding
    else:
        notice(f"Exact rows take {finding.cost}, so they are off and {_RISK}; --exact turns them on.")
    undo()
    return None


def _uncovered(module: nn.Module, stores: list[Store]) -> str | None:
    if layer := uncovered_layer(module):
        return f"its {layer} layers are not covered"
    return "its kind of cache is not covered" if any(type(store) is SnapshotStore for store in stores) else None


def _give_up(name: str, problem: str, wanted: bool | None) -> None:
    if wanted:
        raise ModelError(f"{name} cannot run with exact rows here: {problem}. Leave out --exact.")
    notice(f"{name} cannot run with exact rows here ({problem}), so {_RISK}.")
