"""Describes the public surface as JSON. Run under a release, it prints what later releases must keep."""

import dataclasses
import inspect
import json

import edgespec
import edgespec.mlx_kernels
from edgespec.cli import main

CONSTRUCTED = ("Library", "Server", "Worker")  # by callers, as dataclasses are


def spelled(default):
    return "a function" if inspect.isroutine(default) else repr(default)


def parameters(function):
    return {
        name: {"kind": each.kind.name, "default": None if each.default is each.empty else spelled(each.default)}
        for name, each in inspect.signature(function).parameters.items()
        if not name.startswith("_")
    }


def described(thing):
    if not inspect.isclass(thing):
        return {"parameters": parameters(thing)} if callable(thing) else {"value": repr(thing)}
    if issubclass(thing, Exception):
        return {"bases": [base.__name__ for base in thing.__mro__]}
    members = {
        name: parameters(member) if inspect.isfunction(member) or inspect.ismethod(member) else {}
        for name, member in inspect.getmembers(thing)
        if not name.startswith("_")
    }
    is_constructed = dataclasses.is_dataclass(thing) or thing.__name__ in CONSTRUCTED
    return {"members": members} | ({"parameters": parameters(thing)} if is_constructed else {})


def flags(command):
    program = main._program(command)
    return sorted(name for option in program.params for name in (*option.opts, *option.secondary_opts))


def surface():
    modules = (edgespec, edgespec.mlx_kernels)
    names = {f"{m.__name__}.{name}": described(getattr(m, name)) for m in modules for name in m.__all__}
    return {"names": names, "flags": {command.__name__: flags(command) for command in main.COMMANDS}}


if __name__ == "__main__":
    print(json.dumps(surface(), separators=(",", ":")))
