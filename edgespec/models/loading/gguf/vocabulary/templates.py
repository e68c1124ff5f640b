"""A file's chat templates."""

from edgespec.models.loading.gguf.vocabulary.keys import Metadata, value_of

_KEY = "tokenizer.chat_template"
_BOS = "{{ bos_token }}{# the line break that follows is trimmed #}\n"


def chat_templates(metadata: Metadata, bos: str | None) -> dict[str, str]:
    """Jinja templates by name. Each begins a prompt with `bos`, if that is given."""
    names = {key: key.removeprefix(f"{_KEY}.") for key in metadata if key.startswith(f"{_KEY}.")} | {_KEY: "default"}
    templates = {name: source for key, name in names.items() if (source := value_of(metadata, key, ""))}
    # llama.cpp adds the token itself, so some publishers take it out of the template.
    return {
        name: _BOS + source if bos and "bos_token" not in source and bos not in source else source
        for name, source in templates.items()
    }
