"""Tokenizer files that edgespec wrote itself, as for a GGUF file, and which are taken as they are.

Transformers would swap the pipeline of a Qwen or a Phi-3 for its class's own, whatever class the config names.
"""

from pathlib import Path

import tokenizers

from edgespec.errors import loading
from edgespec.models.end_tokens import declared_end_tokens
from edgespec.models.loading.hub import read_config
from edgespec.models.tokenizing.parts import PipelineCodec, TokenizerConfig, TokenizerParts


def read_verbatim(folder: Path) -> TokenizerParts | None:
    """None unless the folder has the empty file that marks such a tokenizer."""
    if not (folder / "tokenizer.verbatim").exists():
        return None
    written = read_config(folder, "tokenizer_config.json")
    with loading(f"The tokenizer in {folder}", "Delete that folder, and it is made again."):
        pipeline = tokenizers.Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
    named = {role: name for role, name in written.items() if role.endswith("_token")}
    config = TokenizerConfig(
        size=pipeline.get_vocab_size(with_added_tokens=False),  # the added tokens are in the vocabulary too
        added={each.content: each.special for each in pipeline.get_added_tokens_decoder().values()},
        named=named,
        start=pipeline.token_to_id(named.get("bos_token", "")),
        end=pipeline.token_to_id(named.get("eos_token", "")),
        end_tokens=sorted(set(declared_end_tokens(folder))),
        templates={each["name"]: each["template"] for each in written.get("chat_template", ())},
    )
    return TokenizerParts(PipelineCodec(pipeline), config)
