"""What a model's files declare around its network, in the format of sentence-transformers."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgespec.errors import ModelError, cause_of
from edgespec.models.encoders.head import ACTIVATIONS, POOLINGS, Dense, Step, normalized
from edgespec.models.loading.hub import read_config
from edgespec.models.loading.recognising import KindName, refusal, unsupported_part
from edgespec.models.loading.strict import read_safetensors
from edgespec.notices import notice_once

_UNLIMITED = 10**30  # as Transformers writes it
_FLAGS = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "weightedmean": "weightedmean_tokens"}
# Options of the Transformer module that change its results. Other than these, only its length and case do.
_REFUSED = ("processing_kwargs", "query_length", "document_length", "query_expansion", "config_args", "config_kwargs")


@dataclass(frozen=True, kw_only=True)
class Declared:
    pooling: tuple[str, ...]  # whose vectors are joined
    pools_prompt: bool
    steps: tuple[Step, ...]  # after the pooling, and after a cross-encoder's classifier
    dimensions: int | None  # that are kept of the result
    prompts: dict[str, str]
    default_prompt: str
    max_tokens: int
    lower_case: bool
    cuts_start: bool  # of a text that is too long, and not its end
    has_types: bool  # whether the network is told which tokens are the second text's


def read_declared(name: str, folder: Path, kind: KindName) -> Declared:
    """Refuses a model that declares anything which edgespec would not honour."""
    config, general = read_config(folder), _optional(folder, "config_sentence_transformers.json")
    network, tokenizer = _optional(folder, "sentence_bert_config.json"), _optional(folder, "tokenizer_config.json")
    if part := unsupported_part(config, kind):
        raise refusal(name, part)
    if option := next(filter(network.get, _REFUSED), None):
        raise refusal(name, f"its sentence_bert_config.json sets {option}")
    if "message" in (network.get("modality_config") or {}):
        raise refusal(name, "it passes texts through a chat template")
    pooling, steps = _modules(name, folder, kind)
    if kind == "reranker":
        steps.append(_activation(name, _score_activation(config, general)))
    prompts = {key: text or "" for key, text in (general.get("prompts") or {}).items()}
    return Declared(
        pooling=_pooling_modes(name, pooling),
        pools_prompt=pooling.get("include_prompt", True),
        steps=tuple(steps),
        dimensions=general.get("truncate_dim"),
        prompts=prompts,
        default_prompt=prompts.get(general.get("default_prompt_name"), ""),
        max_tokens=declared_max_tokens(folder),
        lower_case=bool(network.get("do_lower_case")),
        cuts_start=tokenizer.get("truncation_side") == "left",
        has_types="token_type_ids" in tokenizer.get("model_input_names", ["token_type_ids"]),
    )


def declared_max_tokens(folder: Path) -> int:
    """The network's own positions may allow fewer."""
    own = _optional(folder, "sentence_bert_config.json").get("max_seq_length")
    return int(own or _optional(folder, "tokenizer_config.json").get("model_max_length") or _UNLIMITED)


def _modules(name: str, folder: Path, kind: KindName) -> tuple[dict[str, Any], list[Step]]:
    """The config of the pooling, and the steps after it."""
    modules = _listed_modules(folder / "modules.json")
    if kind == "reranker" and modules in ([], [("Transformer", "")]):
        return {"pooling_mode": "cls"}, []
    if not modules:
        notice_once(
            f"{name} has no modules.json to declare its pooling, so a text's vector is the mean of its tokens'. "
            "If the Hub has that file, `edgespec models pull` gets it."
        )
        return {}, []
    types = [each for each, _ in modules]
    if types[:2] != ["Transformer", "Pooling"] or not set(types[2:]) <= {"Dense", "Dropout", "Normalize"}:
        raise refusal(name, f"its modules are {', '.join(types)}")
    if modules[0][1] or any(Path(path).name != path or path == ".." for _, path in modules):
        raise refusal(name, "its modules.json names folders other than the usual ones")
    pooling = read_config(folder, _required(name, folder, f"{modules[1][1]}/config.json"))
    after = [(each, path) for each, path in modules[2:] if each != "Dropout"]
    return pooling, [_dense(name, folder, path) if each == "Dense" else normalized for each, path in after]


def _listed_modules(file: Path) -> list[tuple[str, str]]:
    """The type and the folder of each."""
    try:
        return [(_type(each), each["path"]) for each in json.loads(file.read_bytes())] if file.exists() else []
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ModelError(f"{file} cannot be read ({cause_of(error)}). Download the model again.") from None


def _type(module: dict[str, Any]) -> str:
    """The library has moved its classes between packages. Any other class keeps its whole name."""
    whole = str(module["type"])
    return whole.rpartition(".")[2] if whole.startswith("sentence_transformers.") else whole


def _pooling_modes(name: str, config: dict[str, Any]) -> tuple[str, ...]:
    flagged = [mode for mode in POOLINGS if config.get(f"pooling_mode_{_FLAGS.get(mode, mode)}")]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if unknown := set(modes) - POOLINGS.keys():
        raise refusal(name, f"its pooling is {min(unknown)}")
    return modes


def _dense(name: str, folder: Path, path: str) -> Dense:
    config = read_config(folder, _required(name, folder, f"{path}/config.json"))
    if config.get("use_residual") or config.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        raise refusal(name, f"its module {path} is more than a linear layer on the pooled vector")
    tensors, _ = read_safetensors(folder / _required(name, folder, f"{path}/model.safetensors"))
    return Dense.stored(tensors, "linear", _activation(name, config.get("activation_function", "torch.nn.Tanh")))


def _score_activation(config: dict[str, Any], general: dict[str, Any]) -> str:
    """Each of three generations of the library keeps it in another place."""
    earlier = (config.get("sentence_transformers") or {}).get("activation_fn")
    earliest = config.get("sbert_ce_default_activation_function")
    return general.get("activation_fn") or earlier or earliest or "torch.nn.Sigmoid"


def _activation(name: str, whole: str) -> Step:
    if not whole.startswith("torch.") or (found := ACTIVATIONS.get(whole.rpartition(".")[2])) is None:
        raise refusal(name, f"it has the activation {whole}")
    return found


def _required(name: str, folder: Path, path: str) -> str:
    if not (folder / path).is_file():
        raise ModelError(
            f"{name} lacks {path}, which its modules.json calls for. "
            "Get it with `edgespec models pull`, or use the model's original release."
        )
    return path


def _optional(folder: Path, name: str) -> dict[str, Any]:
    return read_config(folder, name) if (folder / name).exists() else {}
