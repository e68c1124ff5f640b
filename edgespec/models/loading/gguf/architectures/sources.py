"""Where each of a model's parameters comes from, with every tensor's shape checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgespec.models.loading.gguf.architectures.metadata import Metadata
from edgespec.models.loading.gguf.header import Tensor

Config = dict[str, Any]
Shape = tuple[int, ...]
Undo = Callable[[np.ndarray], np.ndarray]

_TOWERS = ("v.", "a.", "mm.", "model.vision_tower.")  # which Ollama keeps in the model's own file


@dataclass(frozen=True, eq=False)
class Source:
    """One parameter. A matrix is only ever reordered or split, which can be done to quantized codes too."""

    tensor: str
    rows: np.ndarray | None = None  # which rows to take, in order, from each matrix of a stack
    columns: np.ndarray | None = None  # an order of all the columns, which moves whole heads
    undo: Undo | None = None  # for a small parameter, which stays float and has neither of those

    def apply(self, values: np.ndarray) -> np.ndarray:
        """The parameter, from its tensor's values."""
        if self.rows is not None:
            values = values[..., self.rows, :]
        if self.columns is not None:
            values = values[..., self.columns]
        return self.undo(values) if self.undo else values


@dataclass(frozen=True)
class Architecture:
    """A GGUF file in mlx-lm's terms."""

    config: Config
    parameters: dict[str, Source]  # by path in the module
    has_tower: bool  # for pictures or sound. It is left out
    notices: tuple[str, ...]


class Sources:
    """Collects the sources. A `name` is a tensor's in the file, and a `path` is a parameter's in the module."""

    def __init__(self, tensors: Mapping[str, Tensor], metadata: Metadata) -> None:
        self.metadata = metadata
        self._tensors = tensors
        self._parts: dict[str, tuple[str, np.ndarray]] = {}  # the joined tensor that holds each, and its rows there
        self._parameters: dict[str, Source] = {}
        self._unused: set[str] = set()
        self._notices: list[str] = []
        self.leave_out(*_TOWERS)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors or name in self._parts

    def either(self, *names: str) -> str:
        """Of the names that converters have given one tensor or layer, the first that the file uses."""
        return next((name for name in names if name in self or f"{name}.weight" in self), names[0])

    def size(self, name: str, axis: int) -> int:
        """The length of one of a tensor's axes, counted from the end."""
        shape = self._tensor(name).shape
        return shape[axis] if -axis <= len(shape) else 1

    def factors(self, name: str, count: int) -> np.ndarray:
        """The values of a tensor of positive numbers that belong in the config."""
        self._require_shape(name, (count,))
        tensor = self._tensors[name]
        if tensor.type.name != "F32":
            raise self.metadata.unsupported(f"{name} in {tensor.type.name}")
        values = np.frombuffer(tensor.read(), np.float32)
        if not (np.isfinite(values) & (values > 0)).all():
            raise self.metadata.damaged(f"{name} holds a number that is not positive")
        self._unused.add(name)
        return values

    def split(self, name: str, parts: Mapping[str, int], *, interleaved: bool = False) -> None:
        """If the file joins these layers into one, make each known by its own name. `parts` gives their rows."""
        if f"{name}.weight" not in self:
            return
        total, start = sum(parts.values()), 0
        if self.size(f"{name}.weight", -2) != total:
            raise self.metadata.damaged(f"{name}.weight does not have the {total:,} rows that its metadata implies")
        for index, (part, count) in enumerate(parts.items()):
            rows = np.arange(index, total, len(parts)) if interleaved else np.arange(start, start + count)
            start += count
            self._parts[f"{part}.weight"] = f"{name}.weight", rows
            if f"{name}.bias" in self:
                self._require_shape(f"{name}.bias", self._tensors[f"{name}.weight"].shape[:-1])
                self._parts[f"{part}.bias"] = f"{name}.bias", rows

    def linear(
        self,
        path: str,
        name: str,
        shape: Shape,
        *,
        bias: bool = False,
        rows: np.ndarray | None = None,
        columns: np.ndarray | None = None,
    ) -> None:
        """A layer with a matrix of [outputs, inputs], or a stack of them."""
        tensor, taken = self._located(f"{name}.weight", shape, -2, rows)
        self._parameters[f"{path}.weight"] = Source(tensor, taken, columns)
        if bias:
            tensor, order = self._located(f"{name}.bias", shape[:-1], -1, rows)
            undo = None if order is None else lambda values: values[..., order]
            self._parameters[f"{path}.bias"] = Source(tensor, undo=undo)

    def norm(self, path: str, name: str, width: int, undo: Undo | None = None) -> None:
        """An RMS norm."""
        self.small(f"{path}.weight", f"{name}.weight", (width,), undo)

    def small(self, path: str, name: str, shape: Shape, undo: Undo | None = None) -> None:
        """A parameter that stays float. Converters differ in whether they keep its axes of length 1."""
        if [size for size in self._tensor(name).shape if size > 1] != [size for size in shape if size > 1]:
            self._require_shape(name, shape)
        self._parameters[path] = Source(name, undo=lambda values: (undo or np.asarray)(values.reshape(shape)))

    def leave_out(self, *beginnings: str, notice: str = "") -> None:
        """Pass over the tensors whose names begin so, with the notice if there are any."""
        names = [name for name in self._tensors if name.startswith(beginnings)]
        self._unused.update(names)
        if names and notice:
            self._notices.append(notice)

    def finish(self, config: Config) -> Architecture:
        """Refuses a tensor that has found no place."""
        placed = {source.tensor for source in self._parameters.values()}
        for name in self._tensors:
            if name not in placed and name not in self._unused:
                raise self.metadata.unsupported(f"the tensor {name[:80]!r}")
        has_tower = any(name.startswith(_TOWERS) for name in self._unused)
        return Architecture(config, self._parameters, has_tower, tuple(self._notices))

    def _located(self, name: str, shape: Shape, axis: int, order: np.ndarray | None) -> tuple[str, np.ndarray | None]:
        """The tensor that holds `name`, and what to take along the `axis` of its outputs."""
        if name not in self._parts:
            self._require_shape(name, shape)
            return name, order
        joined, rows = self._parts[name]
        whole = list(shape)
        whole[axis] = self.size(joined, axis)
        self._require_shape(joined, tuple(whole))
        return joined, rows if order is None else rows[order]

    def _require_shape(self, name: str, shape: Shape) -> None:
        if (found := self._tensor(name).shape) != shape:
            raise self.metadata.damaged(f"{name} is {list(found)}, where its metadata implies {list(shape)}")

    def _tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise self.metadata.damaged(f"it lacks the tensor {name}")
        return self._tensors[name]
