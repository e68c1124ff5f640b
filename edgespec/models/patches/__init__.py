"""All that changes mlx-lm's models once they are built. `models/families.py` says what each family needs.

A layer changes class in place, so whatever refers to it still does, and it is still an instance of its old class.
"""

import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from mlx import nn


def mix_in(layer: nn.Module, *mixins: type) -> None:
    """Put the mixins' methods before the layer's own. A layer that a model holds twice gets them once."""
    if not isinstance(layer, mixins):
        layer.__class__ = _mixed(*mixins, type(layer))


def replace_function(module: nn.Module, source: ModuleType, name: str, replacement: Callable[..., Any]) -> None:
    """In each file that defines one of the module's layers, and has imported this function from `source`."""
    for file in {sys.modules[type(layer).__module__] for layer in module.modules()} - {source}:
        if vars(file).get(name) is getattr(source, name):
            setattr(file, name, replacement)


@cache
def _mixed(*classes: type) -> type:
    return type(classes[-1].__name__, classes, {"__module__": classes[-1].__module__})
