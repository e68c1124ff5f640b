"""Importing the models and the loader of mlx-lm without Transformers and the Hub client, which take a second."""

import builtins
import sys
from collections.abc import Collection
from importlib.util import find_spec, module_from_spec
from types import ModuleType, SimpleNamespace
from typing import Any

from edgespec.models.host import harmless_imports

_finishing: set[str] = set()  # the packages whose `__init__` is running


class _DeferredPackage(ModuleType):
    """Its modules can be imported. Its `__init__` runs at the first use of any name in it, and makes it ordinary.

    `importlib.util.LazyLoader` would run that as soon as one of its modules is imported.
    """

    def __getattr__(self, name: str) -> Any:
        # Qt and `inspect` probe every module for names such as `__wrapped__`.
        if not name.startswith("__") or name in ("__all__", "__version__"):
            _finish(self)
        return ModuleType.__getattribute__(self, name)

    def __dir__(self) -> list[str]:
        _finish(self)
        return list(vars(self))

    def __setattr__(self, name: str, value: object) -> None:
        """A module is bound only once `__init__` runs, which may give its name to a function: `mlx_lm.generate`."""
        if value is None or value is not sys.modules.get(f"{self.__name__}.{name}"):
            _finish(self)
        elif self.__name__ not in _finishing:
            return
        vars(self)[name] = value


def defer_package(name: str) -> None:
    """Put off a package's `__init__`, unless it has run. To the host the package stays whole."""
    if name not in sys.modules and (spec := find_spec(name)):
        package = module_from_spec(spec)
        package.__class__ = _DeferredPackage
        parent, _, child = name.rpartition(".")
        if sys.modules.setdefault(name, package) is package and parent:
            setattr(sys.modules[parent], child, package)


def private_copy(name: str, *, without: Collection[str]) -> Any:
    """A module that nobody else sees, in which all that it imports from the modules named `without` is None."""

    def import_unless_left_out(name: str, globals: Any, locals: Any, names: Any, level: int) -> Any:
        if name in without:
            return SimpleNamespace(**dict.fromkeys(names))
        return __import__(name, globals, locals, names, level)

    spec = find_spec(name)
    assert spec and spec.loader
    module = module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_unless_left_out}
    with harmless_imports():
        spec.loader.exec_module(module)
    return module


def _finish(package: ModuleType) -> None:
    with harmless_imports():
        if type(package) is ModuleType or package.__name__ in _finishing:
            return
        assert package.__spec__ and package.__spec__.loader
        try:
            _finishing.add(package.__name__)
            for name, module in sys.modules.copy().items():
                parent, _, child = name.rpartition(".")
                if parent == package.__name__:
                    vars(package)[child] = module
            package.__spec__.loader.exec_module(package)
            ModuleType.__setattr__(package, "__class__", ModuleType)
        finally:
            _finishing.discard(package.__name__)
