"""What each family needs beyond mlx-lm's definition of it. One that has no row runs as it is.

Code is named here and not imported, so that listing models needs no MLX.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Family:
    fused: str = ""  # the function in runners/fused/stacks.py that describes it to the fused step
    native_exact: bool = False  # has exact rows on the native layers too, where a model of it cannot be fused
    recurrent: str = ""  # the class of its recurrent layer, which rolls back by replay; any other goes back whole
    float_embedding: bool = False  # its tied head multiplies by the embedding's array, which so cannot be quantized
    shares_cache: bool = False  # its last layers take their keys from the cache, so a pass without one goes wrong
    vision: str = ""  # the file and class in vision/ that read its pictures
    sees_ahead: Literal["", "everywhere", "in windows"] = ""  # the layers in which a picture's rows see each other
    rope_sections: tuple[int, ...] = ()  # the frequencies that follow time, height and width, unless its config says
    nested_llama: bool = False  # mlx-lm has no definition of it, so the Llama inside it is loaded
    gguf: str = ""  # the file and function in loading/gguf/architectures/ that read its GGUF files
    gguf_names: tuple[str, ...] = ()  # what those files call its architecture
    fits_float16: bool = False  # its activations do, so it keeps a GGUF file's float16 and needs no bfloat16
    splits: bool = False  # its layers hand on nothing but the residual stream, as tests/models/split checks
    layer_extras: int = 0  # how many more values its layers return beside that stream


# By the name of mlx-lm's file, which is the `model_type` unless mlx-lm maps that to another: Mistral is a `llama`.
FAMILIES = {
    "falcon_h1": Family(recurrent="FalconH1Mixer"),
    "gemma3": Family(splits=True, fused="gemma3", vision="gemma3:Gemma3", sees_ahead="everywhere"),
    "gemma3_text": Family(splits=True, fused="gemma3", native_exact=True, gguf="gemma:gemma3", gguf_names=("gemma3",)),
    "gemma3n": Family(shares_cache=True),
    "gemma4": Family(splits=True, fused="gemma4", vision="gemma4:Gemma4", sees_ahead="in windows"),
    "gemma4_text": Family(splits=True, layer_extras=2, fused="gemma4", gguf="gemma:gemma4", gguf_names=("gemma4",)),
    "gpt_oss": Family(splits=True, gguf="gpt_oss:gpt_oss", gguf_names=("gpt-oss", "gptoss")),
    "granitemoehybrid": Family(recurrent="GraniteMoeHybridMamba2Mixer"),
    "idefics3": Family(splits=True, vision="idefics3:Idefics3", nested_llama=True),
    "lfm2": Family(
        splits=True,
        fused="lfm2",
        native_exact=True,
        recurrent="ShortConv",
        gguf="lfm2:lfm2",
        gguf_names=("lfm2",),
        fits_float16=True,
    ),
    "lfm2_moe": Family(splits=True, recurrent="ShortConv", gguf="lfm2:lfm2_moe", gguf_names=("lfm2moe",)),
    "llama": Family(
        splits=True, fused="llama", native_exact=True, gguf="llama:llama", gguf_names=("llama",), fits_float16=True
    ),
    "llama4_text": Family(float_embedding=True),
    "mamba2": Family(splits=True),
    "minicpm": Family(float_embedding=True),
    "ministral3": Family(splits=True, gguf="llama:mistral3", gguf_names=("mistral3",)),
    "nemotron_h": Family(recurrent="NemotronHMamba2Mixer"),
    "phi3": Family(splits=True, gguf="phi:phi3", gguf_names=("phi3",), fits_float16=True),
    "qwen2": Family(
        splits=True, fused="llama", native_exact=True, gguf="qwen:qwen2", gguf_names=("qwen2",), fits_float16=True
    ),
    "qwen3": Family(
        splits=True, fused="llama", native_exact=True, gguf="qwen:qwen3", gguf_names=("qwen3",), fits_float16=True
    ),
    "qwen3_5": Family(
        splits=True,
        fused="qwen3_5",
        native_exact=True,
        recurrent="GatedDeltaNet",
        vision="qwen3_5:Qwen35",
        rope_sections=(11, 11, 10),
        gguf="qwen:qwen3_5",
        gguf_names=("qwen35",),
    ),
    "qwen3_5_moe": Family(
        splits=True,
        fused="qwen3_5",
        vision="qwen3_5:Qwen35",
        rope_sections=(11, 11, 10),
        gguf="qwen:qwen3_5",
        gguf_names=("qwen35moe",),
    ),
    "qwen3_moe": Family(
        splits=True, fused="llama", native_exact=True, gguf="qwen:qwen3", gguf_names=("qwen3moe",), fits_float16=True
    ),
    "qwen3_next": Family(splits=True, recurrent="Qwen3NextGatedDeltaNet"),
    "seed_oss": Family(float_embedding=True),
    "smollm3": Family(
        splits=True, fused="llama", native_exact=True, gguf="llama:smollm3", gguf_names=("smollm3",), fits_float16=True
    ),
    "smolvlm": Family(splits=True, vision="idefics3:Idefics3", nested_llama=True),
}


def family_named(model_type: object) -> Family:
    return FAMILIES.get(str(model_type), Family())


def family_of(layer: object) -> Family:
    """Of a model or one of its layers, by the file that defines it."""
    return family_named(type(layer).__module__.removeprefix("mlx_lm.models."))
