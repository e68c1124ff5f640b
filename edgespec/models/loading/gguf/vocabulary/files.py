"""The files in which a model's folder holds its tokenizer and settings."""

import json
from typing import Any

from edgespec.models.loading.gguf.vocabulary.keys import Metadata, list_of, value_of
from edgespec.models.loading.gguf.vocabulary.pipeline import pipeline_of
from edgespec.models.loading.gguf.vocabulary.templates import chat_templates
from edgespec.models.loading.gguf.vocabulary.tokens import Tokens

_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding", "mask_token": "mask"}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def tokenizer_files(metadata: Metadata) -> dict[str, str]:
    """The text of each file, by its name. A tokenizer that is damaged or of an unknown kind is a `ModelError`."""
    tokens = Tokens(metadata)
    pipeline = pipeline_of(metadata, tokens)
    config: dict[str, Any] = {key: name for key, role in _ROLES.items() if (name := tokens.named(role))}
    if templates := chat_templates(metadata, pipeline.bos):
        config["chat_template"] = [{"name": name, "template": source} for name, source in templates.items()]
    return {
        "tokenizer.json": pipeline.to_json(),
        "tokenizer_config.json": json.dumps(config),
        "tokenizer.verbatim": "",  # or Transformers would read the two, and change them
        "generation_config.json": json.dumps(_ending(metadata, tokens) | _sampling(metadata) | _system(metadata)),
    }


def _ending(metadata: Metadata, tokens: Tokens) -> dict[str, Any]:
    """Ollama keeps stop strings beside the file. Those that spell a control token are end tokens."""
    stops, added = list_of(metadata, "edgespec.stop", str), tokens.added()
    ends = sorted({*tokens.ends(), *(tokens.ids[stop] for stop in stops if added.get(stop))})
    others = [stop for stop in stops if not added.get(stop)]
    return {"eos_token_id": ends} | ({"stop_strings": others} if others else {})


def _system(metadata: Metadata) -> dict[str, str]:
    """Ollama keeps a system prompt beside the file."""
    return {"system_prompt": prompt} if (prompt := value_of(metadata, "edgespec.system", "")) else {}


def _sampling(metadata: Metadata) -> dict[str, float]:
    given = {name: metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    # In float32, 0.6 is 0.6000000238.
    return {name: round(value, 6) for name, value in given.items() if isinstance(value, int | float)}
