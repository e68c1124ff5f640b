"""Control vectors in llama.cpp's format: directions that are added to the outputs of a model's layers."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from mlx import nn

from edgespec.errors import InputError, ModelError
from edgespec.models.loading.gguf.header import read_header
from edgespec.models.patches import mix_in
from edgespec.models.patches.stage import Absent
from edgespec.models.patches.taps import Steered, Trunk
from edgespec.notices import notice

_DIRECTION = re.compile(r"direction\.(\d{1,6})")
_FORMS = "A control vector must be a path, (path, scale) or (path, scale, (first layer, last layer))"

Files = Sequence[tuple[str, dict[int, np.ndarray]]]  # paths, each with its directions by layer


class ControlVector(NamedTuple):
    path: str
    scale: float = 1.0
    layers: tuple[int, int] | None = None  # the first and the last, counted from 0; None for all


def listed_vectors(choices: object) -> tuple[ControlVector, ...]:
    """What `control_vectors=` may be given, checked, and with paths that hold from any working directory."""
    if isinstance(choices, str | os.PathLike):
        choices = [choices]
    if not isinstance(choices, Iterable | None):
        raise InputError(f"control_vectors must be a list, not {type(choices).__name__}.")
    return tuple(map(_checked, choices or ()))


def read_directions(vector: ControlVector) -> dict[int, np.ndarray]:
    """A file's scaled directions for the layers chosen, by layer."""
    try:
        header = read_header(Path(vector.path), vocabulary=False)
    except ModelError as error:
        raise ModelError(f"The control vector cannot be used. {error}") from None
    if header.metadata.get("general.architecture") != "controlvector" or not header.tensors:
        raise ModelError(f"{vector.path} is a GGUF file, but holds no control vector.")
    directions = {}
    for name, tensor in header.tensors.items():
        named = _DIRECTION.fullmatch(name)
        if not named or not int(named[1]):
            raise ModelError(f"{vector.path} has a tensor {name[:80]!r}, which is not direction.1 or a later one.")
        is_row = len(tensor.shape) == 1 and tensor.type.name == "F32"
        if not is_row or not np.isfinite(row := np.frombuffer(tensor.read(), np.float32)).all():
            raise ModelError(f"{name} of {vector.path} is not one row of finite float32 numbers.")
        directions[int(named[1])] = vector.scale * row.astype(np.float64)
    first, last = vector.layers or (0, math.inf)
    return {layer: direction for layer, direction in directions.items() if first <= layer <= last}


def steer(module: nn.Module, name: str, files: Files) -> np.ndarray | None:
    """Make the layers add the directions to their outputs. Returns the sums, [layers, hidden], unless all are 0."""
    if not files:
        return None
    directions = _combined(files, name, len(module.layers), Trunk(module).embedding(mx.array([0])).shape[-1])
    for layer, direction in zip(module.layers, directions, strict=True):
        if direction.any() and not isinstance(layer, Absent):
            mix_in(layer, Steered)
            layer["_direction"] = mx.array(direction)
    return directions if directions.any() else None


def _combined(files: Files, name: str, depth: int, width: int) -> np.ndarray:
    """The sum of the files' directions, [depth, width], for the model of this name."""
    total = np.zeros((depth, width), np.float64)
    for path, directions in files:
        for layer, direction in directions.items():
            if len(direction) != width:
                raise ModelError(
                    f"The control vector {path} is {len(direction):,} wide, and the layers of {name} are {width:,}. "
                    "Use one that was made for this model."
                )
            if layer < depth:
                total[layer] += direction
        if not any(layer < depth for layer in directions):
            notice(f"The control vector {path} has no direction for the layers chosen, so it changes nothing.")
        elif max(directions) >= depth:
            notice(f"The last layer of {name} is {depth - 1}, so the later directions of {path} are left out.")
    if abs(total).max() > np.finfo(np.float16).max:
        raise ModelError("The control vectors are too large for the model's numbers. Lower their scales.")
    return total.astype(np.float32)


def _checked(choice: object) -> ControlVector:
    parts = tuple(choice) if isinstance(choice, tuple | list) else (choice,)
    if not 1 <= len(parts) <= 3 or not isinstance(parts[0], str | os.PathLike):
        raise InputError(f"{_FORMS}, not {choice!r}.")
    path, scale, layers = ControlVector(*parts)
    if isinstance(scale, bool) or not isinstance(scale, int | float) or not math.isfinite(scale):
        raise InputError(f"A control vector's scale must be a number, not {scale!r}.")
    if layers is not None:
        pair = isinstance(layers, tuple | list) and len(layers) == 2 and all(type(each) is int for each in layers)
        if not pair or not 0 <= layers[0] <= layers[1]:
            raise InputError(f"A control vector's layers must be a first and a last, in that order, not {layers!r}.")
        layers = layers[0], layers[1]
    return ControlVector(str(Path(path).expanduser().resolve()), float(scale), layers)
