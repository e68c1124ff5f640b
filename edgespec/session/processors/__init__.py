"""Logit processors: what makes a row's logits depend on the tokens before it."""

from edgespec.models.model import Model
from edgespec.session.processors.grammar import Grammar
from edgespec.session.processors.penalties import Penalties, has_penalties
from edgespec.session.processors.protocol import LogitProcessor
from edgespec.session.processors.thinking import Phase, ThinkBudget
from edgespec.session.request import Request


def processors_for(model: Model, request: Request) -> list[LogitProcessor]:
    """Those that a request needs, at the start of its reply."""
    processors: list[LogitProcessor] = []
    if has_penalties(request.settings):
        processors.append(Penalties(request.settings, request.tokens_before, model.tokenizer.end_tokens, model.width))
    opened = request.parser is not None and request.parser.is_thinking
    phase = Phase.first(model.tokenizer, request.thinking, opened=opened)
    if grammar := request.compiled_grammar(model):
        processors.append(Grammar(grammar, phase, model.width))
    if request.thinking and request.settings.think_budget is not None:
        processors.append(ThinkBudget(phase, request.thinking, request.settings.think_budget))
    return processors
