"""What Ollama's clients are told of models: `/api/tags`, `/api/show`, `/api/ps` and `/api/version`."""

import hashlib
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from edgespec import __version__
from edgespec.chat.pool import ModelPool
from edgespec.errors import ModelError
from edgespec.models.catalogue.local import LocalModel, local_config, local_model, local_template
from edgespec.models.catalogue.parameters import parameter_count
from edgespec.models.encoders.declared import declared_max_tokens
from edgespec.models.loading.gguf_names import LATEST
from edgespec.models.loading.hub import with_text_config
from edgespec.models.loading.presets import target_and_bits
from edgespec.models.model import held_context
from edgespec.server.dialects.ollama_writer import timestamp
from edgespec.server.dialects.reading import Fields
from edgespec.server.dialects.writing import Json
from edgespec.server.leases import FOREVER_SECONDS
from edgespec.server.models import LoadedModel, ServedModels, public_name

_API_VERSION = "0.33.0"  # Ollama's, whose API this is. Clients refuse a server whose version is too low
_OF_KIND = {"model": ["completion"], "embedder": ["embedding"]}  # Ollama has no rerankers
_OF_ABILITY = {"calls tools": "tools", "thinks": "thinking", "sees": "vision"}
_FLOATS = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}

# The routes that would change what is on disk, and what to do instead.
REFUSALS = {
    "/api/pull": "A request never starts a download. Run `edgespec models pull NAME`, with a Hugging Face id.",
    "/api/delete": "A request never deletes a model. Run `edgespec models rm NAME`.",
    **dict.fromkeys(
        ("/api/create", "/api/blobs/{id}"),
        "There are no Modelfiles. Give `edgespec serve` the model, and its settings as flags.",
    ),
    "/api/copy": "Models have no aliases. Any name that `edgespec models` does not list means the server's own model.",
    "/api/push": "edgespec uploads nothing. `edgespec models --json` gives each model's folder.",
}


class ShowBody(Fields):
    model: str = ""
    name: str = ""  # the same, from older clients


@dataclass(frozen=True, kw_only=True)
class Card:
    """A model as the pool holds it or would load it. Reading one loads nothing."""

    name: str  # as clients know it
    capabilities: list[str]
    details: Json
    parameters: int
    size: int  # bytes on disk
    modified_at: str

    @classmethod
    def read(cls, pool: ModelPool, model: str, local: LocalModel | None = None) -> Self:
        local, options, loaded = local or local_model(model), pool.options_for(model), pool.loaded.get(model)
        config = with_text_config(local_config(local))
        family, declared = str(config.get("model_type", "")), held_context(config, options["context"])
        most = (options["context"] or declared) if local.kind == "model" else declared_max_tokens(local.folder)
        stored = quantization.get("bits") if isinstance(quantization := config.get("quantization"), dict) else None
        bits = stored or (target_and_bits(model, options["bits"])[1] if local.kind == "model" else None)
        floats = _FLOATS.get(str(config.get("dtype") or config.get("torch_dtype")), "")
        as_stored = local.quantization if stored or not bits else ""
        parameters = parameter_count(local)
        details = {
            "parent_model": "",
            "format": "gguf" if local.file else "safetensors",
            "family": family,
            "families": [family],
            "parameter_size": _abbreviated(parameters),
            "quantization_level": as_stored or (f"Q{bits}" if bits else floats),
            "context_length": loaded.context_length if loaded else min(declared, most),
            "embedding_length": config.get("hidden_size", 0),
        }
        return cls(
            name=public_name(model),
            capabilities=[*_OF_KIND.get(local.kind, []), *(_OF_ABILITY[each] for each in local.abilities)],
            details=details,
            parameters=parameters,
            size=local.size_bytes,
            modified_at=timestamp((local.file or local.folder).stat().st_mtime),
        )

    def entry(self) -> Json:
        """In a list. Clients use the digest only to tell models apart, so no weights are read for it."""
        digest = hashlib.sha256(f"{self.name!r} {self.modified_at}".encode()).hexdigest()
        names = dict.fromkeys(("name", "model"), self.name if ":" in self.name else self.name + LATEST)
        return names | {"size": self.size, "digest": digest, "details": self.details}


def tags(models: ServedModels) -> Json:
    listed = [
        card.entry() | {"modified_at": card.modified_at, "capabilities": card.capabilities}
        for card in _cards(models.pool, models.listed()).values()
    ]
    return {"models": listed}


def ps(models: ServedModels, loaded: list[LoadedModel]) -> Json:
    cards = _cards(models.pool, dict.fromkeys(model.name for model in loaded))
    listed = [
        cards[model.name].entry()
        | dict.fromkeys(("size", "size_vram"), model.weight_bytes)
        | {"context_length": model.context_length}
        | {"expires_at": timestamp(time.time() + (FOREVER_SECONDS if model.expires_in is None else model.expires_in))}
        for model in loaded
        if model.name in cards
    ]
    return {"models": listed}


def show(models: ServedModels, model: str) -> Json:
    local = local_model(model)
    card = Card.read(models.pool, model, local)
    family, details = card.details["family"], card.details
    facts = {"general.architecture": family, "general.basename": card.name, "general.parameter_count": card.parameters}
    facts |= {f"{family}.{name}": details[name] for name in ("context_length", "embedding_length")}
    return {
        "modelfile": "",
        "license": "",
        "template": local_template(local),
        "parameters": f"num_ctx {details['context_length']}",
        "details": details,
        "model_info": facts,
        "capabilities": card.capabilities,
        "modified_at": card.modified_at,
    }


def version() -> Json:
    return {"version": _API_VERSION, "edgespec": __version__}


def _abbreviated(count: int) -> str:
    """With as many decimals as Ollama gives: 3.2B, 134.52M or 260K."""
    for unit, scale, decimals in (("B", 10**9, 1), ("M", 10**6, 2), ("K", 10**3, 0)):
        if count >= scale:
            return f"{count / scale:.{decimals if count % scale else 0}f}{unit}"
    return str(count)


def _cards(pool: ModelPool, described: Mapping[str, LocalModel | None]) -> dict[str, Card]:
    """The cards of the models that Ollama's clients can use. One whose files are damaged must not hide the rest."""
    cards = {}
    for name, local in described.items():
        with suppress(ModelError, OSError, ValueError, TypeError):
            cards[name] = Card.read(pool, name, local)
    return {name: card for name, card in cards.items() if card.capabilities}
