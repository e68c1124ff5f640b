"""Stage 3: text becomes a prompt, of token ids and pictures."""

from edgespec.chat.messages import Message
from edgespec.chat.template.config import PromptConfig
from edgespec.chat.template.rendering import PromptText
from edgespec.chat.template.turns import generated_ids
from edgespec.models.prompt import Prompt


def tokenise(config: PromptConfig, rendered: PromptText) -> Prompt:
    """An unchanged reply keeps the ids that it was generated as, so that the KV cache still matches."""
    tokenizer, vision = config.model.tokenizer, config.model.vision
    ids = tokenizer.encode_escaped(rendered.text, start=not tokenizer.has_template, most=config.model.context_length)
    if rendered.generated:
        spliced = _with_generated_ids(config, rendered.text, rendered.generated)
        if tokenizer.decode(spliced) == tokenizer.decode(ids):  # some tokenizers put a space before each piece of text
            ids = spliced
    if rendered.pictures and vision:
        return vision.prompt(ids, rendered.pictures, config.settings.image_tiles)
    return Prompt.of(ids)


def _with_generated_ids(config: PromptConfig, text: str, generated: list[tuple[str, Message]]) -> list[int]:
    tokenizer, escape = config.model.tokenizer, config.traits.escape_reply
    ids: list[int] = []
    done = end = 0  # in characters: how much of the text is tokenized, and where the latest reply ends
    for before, reply in generated:
        start, content = end + len(before), escape(reply.content)
        shown = [form for form in (content, content.lstrip("\n"), content.strip()) if text.startswith(form, start)]
        if not (shown and text.startswith(before, end)):
            break
        end, own = start + len(shown[0]), generated_ids(tokenizer, reply)
        written = tokenizer.decode(own)
        if form := next((each for each in (written, escape(written)) if text.endswith(each, done, end)), ""):
            ids += tokenizer.encode_escaped(text[done : end - len(form)]) + own
            done = end
    return ids + tokenizer.encode_escaped(text[done:])
