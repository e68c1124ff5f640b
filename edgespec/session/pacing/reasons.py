"""One line on what the pacer is doing, and why."""

from collections.abc import Mapping

from edgespec.drafters.protocol import Drafter
from edgespec.session.pacing.pacer import Pacer
from edgespec.session.pacing.plan import Plan

_LONGEST = 16  # draft tokens worth considering for a sentence


def pacing_of(pacer: Pacer, batch: int, drafters: Mapping[str, Drafter], fixed_length: int | None) -> str:
    if not drafters:
        return "Not drafting: no drafter is loaded"
    if fixed_length is not None:
        return f"{'Drafting' if fixed_length else 'Not drafting'}: the draft length is fixed at {fixed_length}"
    models = [name for name, drafter in drafters.items() if not drafter.free]
    if not models:
        plan = pacer.plan(next(iter(drafters)), batch, drafting=batch, most=_LONGEST)
        if plan.can_pay:
            return "Drafting only where text repeats: there is no draft model"
        return f"Drafting paused: checking a token costs {plan.verifying[1]:.0%} of a step"

    name = max(models, key=lambda name: (name not in pacer.paused, pacer.histories[name].speed))
    plan = pacer.plan(name, batch, drafting=batch, most=min(_LONGEST, drafters[name].longest))
    if name not in pacer.paused:
        return f"Drafting about {max(1, plan.best_length())} ahead: {_costs(plan)}"
    paused = "Drafting paused" if len(models) == len(drafters) else "Drafting paused, except where text repeats"
    if pacer.paused[name] == "backlog":
        return f"{paused}: the drafter would take too long to read the context"
    return f"{paused}: {_costs(plan)}{', and too few are accepted' if plan.can_pay else ''}"


def _costs(plan: Plan) -> str:
    return f"a token costs {plan.drafting[1]:.0%} of a step to draft and {plan.verifying[1]:.0%} to check"
