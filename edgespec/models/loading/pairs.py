"""The drafters that are published for a base model, and which base a quantization or a local copy is of."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from edgespec.models.loading.gguf_names import model_in

PAIRS = {
    "Qwen/Qwen3-4B": "deepseek-ai/dspark_qwen3_4b_block7",
    "Qwen/Qwen3-8B": "deepseek-ai/dspark_qwen3_8b_block7",
    "Qwen/Qwen3-14B": "deepseek-ai/dspark_qwen3_14b_block7",
    "Qwen/Qwen3.5-4B": "z-lab/Qwen3.5-4B-DFlash",
    "Qwen/Qwen3.8-27B": "incoai/Qwen3.8-27B-DFlash2",
    "google/gemma-4-12B-it": "deepseek-ai/dspark_gemma4_12b_block7",
    "google/gemma-4-26B-A4B-it": "google/gemma-4-26B-A4B-it-assistant",
    "google/gemma-4-31B-it": "google/gemma-4-31B-it-assistant",
    "LiquidAI/LFM2.5-1.2B-Instruct": "LiquidAI/LFM2.5-1.2B-Instruct-DSpark",
    "LiquidAI/LFM2.5-2.6B": "LiquidAI/LFM2.5-2.6B-DSpark",
    "meta-models/Muse-Glimmer-30B": "z-lab/Muse-Glimmer-30B-DFlash2",
    "openbmb/MiniCPM5-2B": "openbmb/MiniCPM5-2B-DSpark",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM3-3B": "HuggingFaceTB/SmolLM2-135M-Instruct",
}

# What converters add to a name. Any other word, such as Base, Instruct or a date, means other weights.
_FORMAT = (
    r"mlx|gguf|i1|[ad]wq|gptq|optiq|mixed|quantized"
    r"|(\d(\.\d+)?)?-?(bits?|bpw)|\d|o?q\d[a-z\d]*|(bf|fp?|int|mxfp|nvfp)\d+|gs?\d+"
)


def published_drafter(name: str, folder: Path | None = None, title: str = "") -> str | None:
    """The drafter for the model of this Hub id or path, whose files are in `folder`.

    `title` is a GGUF's `general.name`. Its `general.base_model` is not used, since a fine-tuned model names one too.
    """
    aliases = [name, title.replace(" ", "-"), *(_aliases(folder) if folder else ())]
    return next((drafter for alias in aliases for base, drafter in PAIRS.items() if is_copy(alias, base)), None)


def is_copy(name: str, base: str) -> bool:
    """Whether a name is that of the model with this Hub id, in any format."""
    owner, model = map(re.escape, base.split("/"))
    return bool(re.fullmatch(rf"({owner}[-_.]+)?{model}([-_.]({_FORMAT}))*", model_in(name), re.IGNORECASE))


def _aliases(folder: Path) -> Iterator[str]:
    if folder.parent.name == "snapshots":  # a path into the Hugging Face cache: models--OWNER--NAME/snapshots/COMMIT
        yield folder.parent.parent.name.rpartition("--")[2]
    if source := _converted_from(folder):
        yield source


def _converted_from(folder: Path) -> str | None:
    """The source that a converter wrote in the model card. A fine-tuned model's card names a base too."""
    with contextlib.suppress(Exception):  # a card is optional, and nothing checks what it holds
        text = (folder / "README.md").read_text(encoding="utf-8-sig").lstrip()
        if not text.startswith("---") or "base_model" not in text:
            return None
        from huggingface_hub import RepoCard

        card = RepoCard(text).data.to_dict()
        source = card.get("base_model")
        source = source[0] if isinstance(source, list) and len(source) == 1 else source
        relation = card.get("base_model_relation", "quantized" if card.get("library_name") == "mlx" else None)
        if relation == "quantized" and isinstance(source, str):
            return source
    return None
