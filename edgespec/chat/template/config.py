"""All that a prompt depends on beside its messages, worked out once for a request."""

import datetime
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from edgespec.chat.messages import Conversation, Tool
from edgespec.chat.template.marks import USUAL
from edgespec.chat.template.tool_forms import shown_tools
from edgespec.chat.template.traits import PLAIN, Traits, switch, traits_of
from edgespec.chat.tools.reader import CallReader
from edgespec.models.loading.presets import preset_for
from edgespec.models.model import Model
from edgespec.notices import notice_once
from edgespec.session.output.parser import Syntax
from edgespec.session.settings import Settings

_PLAIN_TOOLS = """You can call these tools:
{tools}

To call one, write this and then stop. Its result comes back in <tool_response> tags.
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


@dataclass(frozen=True)
class PromptConfig:
    """Made by `prompt_config`, and read by each stage from messages to a prompt."""

    model: Model
    settings: Settings
    traits: Traits
    tools: tuple[Tool, ...]
    system: str  # escaped; it also describes the tools if the template cannot
    arguments: dict[str, Any]  # the template's variables
    date: datetime.date | None  # what the template is told that today is
    think: bool | None  # None leaves the choice to the template
    marks: tuple[str, str]  # that open and close a thought

    @cached_property
    def syntax(self) -> Syntax:
        """How the model lays out a reply that is free to make any calls."""
        return replace(self.traits.syntax, thinking=self.marks, calls=CallReader(self.traits.tools.format, self.tools))


def prompt_config(model: Model, conversation: Conversation, settings: Settings) -> PromptConfig:
    """For a conversation's system prompt, tools and date, whichever of its messages are then shown."""
    traits, think = traits_of(model.tokenizer), _should_think(model, settings)
    effort = traits.efforts.requested(settings.template_args, think)
    marks = traits.efforts.marks.get(effort or "") or traits.syntax.thinking or USUAL
    arguments = traits.efforts.translated(settings.template_args, effort) | switch(think)
    system = traits.escape_reply(conversation.system or model.default_system)
    tools = traits.escape_json(shown_tools(model.tokenizer, conversation.tools))
    if tools and traits.tools is PLAIN:
        notice_once("This model's template has no tools that edgespec can read, so a plain prompt describes them.")
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        system = "\n\n".join(filter(None, [system, _PLAIN_TOOLS.format(tools=listed)]))
    elif tools and traits.tools.variable:
        arguments[traits.tools.variable] = tools
    date = datetime.date.fromisoformat(conversation.date) if conversation.date else None
    return PromptConfig(model, settings, traits, conversation.tools, system, arguments, date, think, marks)


def _should_think(model: Model, settings: Settings) -> bool | None:
    """The setting, else the template's argument, else the preset's choice."""
    if settings.think is not None:
        return settings.think
    if isinstance(argument := settings.template_args.get("enable_thinking"), bool):
        return argument
    if settings.think_budget:
        return True
    return preset.think if (preset := preset_for(model.name)) else None
