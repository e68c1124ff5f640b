"""The marks of thinking at the end of a prompt and in a reply."""

from edgespec.chat.documents.text_files import whole_characters
from edgespec.chat.template.config import PromptConfig
from edgespec.chat.template.marks import USUAL
from edgespec.models.loading.presets import preset_for
from edgespec.notices import notice_once
from edgespec.session.request import ThinkingMarks


def opens_thinking(config: PromptConfig, prompt: str) -> bool:
    """Whether the reply to a prompt begins inside a thought."""
    return prompt.rstrip().endswith(config.marks[0])


def without_thinking(config: PromptConfig, prompt: str) -> str:
    """The prompt with an empty thought at its end, if the template has no switch to turn thinking off."""
    traits, (opening, closing) = config.traits, config.marks
    gap = "" if traits.syntax.channels else "\n"
    if opens_thinking(config, prompt):
        return prompt + closing + gap
    # Many models that never think have the usual marks in their vocabulary.
    opens_itself = config.marks != USUAL or opening in config.model.tokenizer.template
    if traits.has_switch or _closes_thinking(config, prompt) or not opens_itself:
        return prompt
    answer = "" if config.tools else traits.answer_opening  # a call may need another opening
    return prompt + opening + gap + closing + (answer or gap)


def reply_text(config: PromptConfig, thinking: str, content: str, *, opened: bool = False) -> str:
    """A reply so far, as the model would have written it. With `opened`, the prompt has the opening mark."""
    traits, (opening, closing) = config.traits, config.marks
    thinking, content = traits.escape(thinking), traits.escape_reply(content)
    if not (opened or thinking):
        wrapped = content and (traits.syntax.channels or traits.answer_opening.strip())
        return whole_characters(traits.answer_opening + content if wrapped else content)
    gap = "" if traits.syntax.channels else "\n"
    answer = content and f"{gap}{closing}{traits.answer_opening or 2 * gap}{content}"
    return whole_characters(("" if opened else opening + gap) + thinking + answer)


def thinking_marks(config: PromptConfig, prompt: str, *, into_answer: bool) -> ThinkingMarks | None:
    """The text that opens and closes the thinking of the reply to a prompt, or None if it can have none."""
    traits, think, opened = config.traits, config.think, opens_thinking(config, prompt)
    if not opened and (think is False or not traits.syntax.thinking or _closes_thinking(config, prompt)):
        if think:
            notice_once("This model's template has no way to make it think, so it answers at once.")
        return None
    if opened or think or traits.thinks_by_default:
        if config.settings.greedy and config.settings.think_budget is None:
            notice_once("Greedy thinking can loop for ever, so set a temperature or a budget for it, or turn it off.")
        if (preset := preset_for(config.model.name)) and preset.think is False:
            notice_once("This preset's drafter was trained without thinking, so expect less gain while it thinks.")
    opening, closing = config.marks
    before, after = traits.thought_margins
    if into_answer and traits.answer_opening.strip():
        return ThinkingMarks(opening, closing + traits.answer_opening, before)
    return ThinkingMarks(opening, closing, before, after)


def _closes_thinking(config: PromptConfig, prompt: str) -> bool:
    """Whether a prompt ends with a finished thought. A mark that closes every message does not show that."""
    before, closing, rest = prompt.rpartition(config.marks[1])
    is_own_mark = "think" in closing.lower() or opens_thinking(config, before)
    return is_own_mark and not rest.strip()
