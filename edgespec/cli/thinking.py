"""The bound that `generate` puts on greedy thinking, which could otherwise loop until the context is full."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import edgespec
from edgespec.notices import notice_once

THINK_BUDGET = 2048  # tokens, or half of the context if that is less


def default_budget(session: "edgespec.Session", settings: "edgespec.Settings") -> dict[str, Any]:
    """The setting to add for one reply: a budget if it would think greedily with none, and otherwise nothing."""
    choices = (settings.think, settings.template_args.get("enable_thinking"), session.thinks)
    thinks = next((choice for choice in choices if isinstance(choice, bool)), False)
    can_think = session.thinks is not None
    if not (can_think and thinks and settings.greedy) or settings.think_budget is not None:
        return {}
    budget = min(THINK_BUDGET, session.context_length // 2)
    notice_once(f"Greedy thinking can loop, so it is limited to {budget:,} tokens; --think-budget changes that.")
    return {"think_budget": budget}


def settings_of(request: Mapping[str, Any], defaults: "edgespec.Settings") -> "edgespec.Settings":
    """The settings of a request of `--input`, whose own go over those of the flags."""
    return defaults.replace(**{field.name: request[field.name] for field in fields(defaults) if field.name in request})
