"""A conversation as edgespec renders it, beside what Transformers makes of it."""

import datetime

from edgespec.models.tokenizing.jinja import render_chat


def both_renderings(pretrained, messages, variables):
    """Each is None if the template refuses."""
    source, today = pretrained.chat_template, datetime.date.today()
    templates = source if isinstance(source, dict) else {"default": source}
    return (
        _unless_refused(lambda: render_chat(templates, messages, pretrained.special_tokens_map | variables, today)),
        _unless_refused(lambda: pretrained.apply_chat_template(messages, tokenize=False, **variables)),
    )


def _unless_refused(render):
    try:
        return render()
    except Exception:
        return None
