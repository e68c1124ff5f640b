"""Whether a reply thinks, and what there is to say about that."""

from edgespec.chat.template.rendering import Renderer
from edgespec.models.loading.presets import preset_for
from edgespec.models.model import Model
from edgespec.notices import notice_once
from edgespec.session.request import ThinkingMarks
from edgespec.session.settings import Settings


def choose_thinking(model: Model, settings: Settings) -> bool | None:
    """The setting, else the template's argument, else the preset's choice. None leaves it to the template."""
    if settings.think is not None:
        return settings.think
    if isinstance(argument := settings.template_args.get("enable_thinking"), bool):
        return argument
    if settings.think_budget:
        return True
    return preset.think if (preset := preset_for(model.name)) else None


def thinking_marks(
    model: Model, renderer: Renderer, settings: Settings, prompt: str, *, into_answer: bool
) -> ThinkingMarks | None:
    """The text that opens and closes the thinking of the reply to a prompt, or None if it can have none."""
    traits, think = renderer.traits, renderer.framing.think
    opened = renderer.opens_thinking(prompt)
    if not opened and (think is False or not traits.syntax.thinking or renderer.closes_thinking(prompt)):
        if think:
            notice_once("This model's template has no way to make it think, so it answers at once.")
        return None
    if opened or think or traits.thinks_by_default:
        if settings.greedy and settings.think_budget is None:
            notice_once("Greedy thinking can loop for ever, so set a temperature or a budget for it, or turn it off.")
        if (preset := preset_for(model.name)) and preset.think is False:
            notice_once("This preset's drafter was trained without thinking, so expect less gain while it thinks.")
    opening, closing = renderer.marks
    before, after = traits.thought_margins
    if into_answer and traits.answer_opening.strip():
        return ThinkingMarks(opening, closing + traits.answer_opening, before)
    return ThinkingMarks(opening, closing, before, after)
