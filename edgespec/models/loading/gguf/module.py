"""The module that a GGUF file's plan calls for, before any weight is read."""

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_map_with_path

from edgespec.models.loading.gguf.plan import FLOAT32_PARAMETERS, Plan, Scheme


def shape_like(plan: Plan, module: nn.Module) -> None:
    """Give each parameter of a new module the plan's format. They are placeholders, and nothing is evaluated."""

    def placeholder(path: str, array: mx.array) -> mx.array:
        return mx.zeros(array.shape, mx.float32 if path.endswith(FLOAT32_PARAMETERS) else getattr(mx, plan.dtype))

    def scheme(path: str, layer: nn.Module) -> dict[str, int | str] | bool:
        return path in plan.schemes and hasattr(layer, "to_quantized") and Scheme(*plan.schemes[path])._asdict()

    module.update(tree_map_with_path(placeholder, module.parameters()))
    nn.quantize(module, class_predicate=scheme)
    module.eval()
