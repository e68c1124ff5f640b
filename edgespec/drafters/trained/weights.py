"""Reads a drafter's tensors, and loads them strictly: a wrong drafter would only be slow, so nobody would notice."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from edgespec.drafters.trained.torch_file import read_torch_file
from edgespec.errors import ModelError

Tensors = dict[str, mx.array]

ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale")  # we do not quantize activations
FP8_BLOCK = 128


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of a folder, or else its PyTorch files."""
    for pattern in ("model*.safetensors", "*.safetensors", "pytorch_model*.bin"):
        if files := sorted(path for path in folder.glob(pattern) if not path.name.startswith(".")):
            return files
    raise ModelError(f"{folder} has no .safetensors or pytorch_model.bin file. Download the drafter again.")


def read_tensors(files: Iterable[Path], wanted: Callable[[str], bool] = lambda name: True) -> Tensors:
    """The tensors by name, with NVFP4 and FP8 matrices expanded. Those of a safetensors file are read on use."""
    tensors: Tensors = {}
    for path in files:
        stored = read_torch_file(path) if path.suffix == ".bin" else read_safetensors(path)[0]
        tensors |= {name: t for name, t in stored.items() if wanted(name) and not name.endswith(ACTIVATION_SCALES)}
    for name in [name for name in tensors if name.endswith(".weight") and tensors[name].dtype == mx.uint8]:
        try:
            tensors[name] = _expand(name, tensors).astype(mx.bfloat16)
        except (KeyError, ValueError) as error:
            raise ModelError(f"The tensor {name} is quantized in an unsupported way. Use a 16-bit copy.") from error
    return tensors


def load_strictly(module: nn.Module, tensors: Tensors, source: str) -> None:
    """Fill every parameter. Matrices that MLX quantized stay so."""
    nn.quantize(module, class_predicate=lambda path, part: _stored_quantization(path, part, tensors))
    wanted = dict(tree_flatten(module.parameters()))
    misshapen = [
        f"{name} ({list(tensors[name].shape)}, not {list(parameter.shape)})"
        for name, parameter in wanted.items()
        if name in tensors and tensors[name].shape != parameter.shape
    ]
    faults = {"missing": wanted.keys() - tensors, "unexpected": tensors.keys() - wanted, "misshapen": misshapen}
    if found := [f"{fault} {_some(sorted(names))}" for fault, names in faults.items() if names]:
        raise ModelError(
            f"The weights of {source} do not match its config.json: {'; '.join(found)}. "
            "It is incomplete, or a variant that edgespec does not support."
        )
    module.load_weights(list(tensors.items()))


def read_safetensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    """The tensors, which are read on use, and the file's metadata."""
    try:
        return mx.load(str(path), return_metadata=True)  # type: ignore[return-value]
    except (RuntimeError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {error} Download it again.") from error


def _expand(name: str, tensors: Tensors) -> mx.array:
    """The values of a matrix of bytes. Its scales are taken out of `tensors`."""
    packed = tensors[name]
    if f"{name}_scale_2" in tensors:  # NVFP4: two values in a byte, an FP8 scale for each 16, and one for the whole
        values = mx.dequantize(packed.view(mx.uint32), tensors.pop(f"{name}_scale"), mode="nvfp4", dtype=mx.float32)
        return values * tensors.pop(f"{name}_scale_2")
    values = mx.from_fp8(packed, mx.float32)
    if f"{name}_scale_inv" in tensors:  # a scale for each square block
        scales = mx.repeat(mx.repeat(tensors.pop(f"{name}_scale_inv"), FP8_BLOCK, 0), FP8_BLOCK, 1)
        return values * scales[: values.shape[0], : values.shape[1]]
    return values * tensors.pop(f"{name}_scale").reshape(-1, 1)


def _stored_quantization(path: str, part: nn.Module, tensors: Tensors) -> dict[str, int | str] | bool:
    """How MLX quantized a matrix, told from its shapes: the config names paths as they were before renaming."""
    packed, scales = tensors.get(f"{path}.weight"), tensors.get(f"{path}.scales")
    if packed is None or scales is None or not hasattr(part, "to_quantized"):
        return False
    inputs = part.weight.shape[-1]
    bits, group = packed.shape[-1] * 32 / inputs, inputs / scales.shape[-1]
    if scales.dtype == mx.uint8:
        mode = {(4, 16): "nvfp4", (4, 32): "mxfp4", (8, 32): "mxfp8"}.get((bits, group))
    else:
        mode = "affine" if bits in (2, 3, 4, 5, 6, 8) and group in (32, 64, 128) else None
    return {"bits": int(bits), "group_size": int(group), "mode": mode} if mode else False


def _some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
