"""Runs the text that MLX generates for `mx.fast.metal_kernel`, on a Linux CPU. docs/kernels.md says what it checks."""

import math
import re
import shutil
import struct
import subprocess
from collections import Counter
from pathlib import Path

import mlx.core as mx
import numpy as np

HERE = Path(__file__).parent
CLANG = shutil.which("clang-19")
GCC = shutil.which("g++")
_metal_kernel = mx.fast.metal_kernel

_CHECKED = "-O1 -fsanitize=thread,undefined,float-cast-overflow -fsanitize-undefined-trap-on-error"
_AS_METAL = "-std=c++17 -ffp-contract=off -fsingle-precision-constant -Wall -Wno-unused -Werror"
_AS_OPENCL = (
    "-x clcpp -cl-std=clc++2021 -cl-no-stdinc -fsyntax-only --target=x86_64-linux-gnu -Xclang -cl-ext=-all,+cl_khr_fp16"
    ",+__opencl_c_generic_address_space"
)
_ATTRIBUTES = {
    "thread_position_in_threadgroup": "member",
    "threadgroup_position_in_grid": "group",
    "thread_position_in_grid": "group * group_size + member",
}


class KernelFault(AssertionError):
    """A kernel did not compile, or did something that a GPU does not allow."""


class Emulator:
    """`metal_kernel` stands in for MLX's. Each variant of a kernel is compiled once, into `folder`."""

    def __init__(self, folder):
        self.launches = Counter()
        self._folder = folder
        self._programs = {}
        self._runtime = folder / "runtime.o"
        _run([GCC, "-std=c++20", "-O1", "-c", HERE / "runtime.cpp", "-o", self._runtime])

    def metal_kernel(self, name, input_names, **definition):
        kernel = _metal_kernel(name=name, input_names=input_names, **definition)

        def launch(*, inputs, grid, threadgroup, output_shapes, output_dtypes, template=()):
            assert grid[1:] == threadgroup[1:] == (1, 1) and grid[0] % threadgroup[0] == 0
            inputs = [value if isinstance(value, mx.array) else mx.array(value) for value in inputs]
            outputs = {"output_shapes": output_shapes, "output_dtypes": output_dtypes}
            text = _generated(kernel, inputs, grid=grid, threadgroup=threadgroup, template=list(template), **outputs)
            named = dict(zip(input_names, inputs, strict=True))
            named |= {f"{name}_shape": mx.array(value.shape, mx.int32) for name, value in named.items()}
            buffers = [named[name] for name in re.findall(r"(\w+) \[\[buffer", text)[: -len(output_shapes)]]
            self.launches[name] += 1
            seed = self.launches.total()
            return _launch(self._program(text), seed, grid[0] // threadgroup[0], threadgroup[0], buffers, **outputs)

        return launch

    def _program(self, text):
        if text not in self._programs:
            program = self._folder / f"kernel{len(self._programs)}"
            header = ["-include", HERE / "metal.h", "-"]
            _run([CLANG, *_AS_OPENCL.split(), *header], _as_opencl(text).encode())
            flags = f"-x c++ -c {_AS_METAL} {_CHECKED}".split()
            _run([GCC, *flags, "-o", f"{program}.o", *header], _as_cpp(text).encode())
            _run([GCC, f"{program}.o", self._runtime, "-o", program])
            self._programs[text] = program
        return self._programs[text]


def _generated(kernel, inputs, **launch):
    """MLX writes out a kernel's whole text while it traces an export, even with no GPU."""
    events = []
    mx.export_function(events.append, lambda *arrays: kernel(inputs=list(arrays), **launch), *inputs)
    return next(event["arguments"][1] for event in events if event.get("name") == "CustomKernel")


def _without_attributes(text):
    """The text, with the kernel marked KERNEL and its one template argument bound by an alias."""
    if instance := re.search(r"^template \[\[host_name.*<(\w+)>;$", text, re.MULTILINE):
        text = text.replace(instance[0], "")
        text = text.replace("template <typename T>\n[[kernel]]", f"using T = {instance[1]};\n[[kernel]]")
    return re.sub(r"\[\[.*?\]\]", "", text.replace("[[kernel]]", "KERNEL"))


def _as_opencl(text):
    return _without_attributes(text).replace("KERNEL", "__kernel")


def _as_cpp(text):
    name, parameters = re.search(r"\[\[kernel\]\] void (\w+)\((.*?\]\])\) \{", text, re.DOTALL).groups()
    arguments = []
    for kind, attribute in re.findall(r"(\S.*) \w+ \[\[(.*?)\]\]", parameters):
        if slot := re.fullmatch(r"buffer\((\d+)\)", attribute):
            arguments.append(f"{'*' * kind.endswith('&')}({kind[:-1]}*)buffers[{slot[1]}]")
        else:
            arguments.append(f"uint3{{{_ATTRIBUTES[attribute]}, 0, 0}}")
    text = re.sub(r"^constant ", "constexpr ", _without_attributes(text).replace("KERNEL", ""), flags=re.MULTILINE)
    text = re.sub(
        r"threadgroup (\w+) (\w+)\[(.*?)\];", r"\1* \2 = (\1*)emu_threadgroup(__LINE__, sizeof(\1), \3);", text
    )
    entry = "void emu_entry(void** buffers, uint group, uint member, uint group_size)"
    return f"{text}\n{entry} {{ {name}({', '.join(arguments)}); }}\n"


def _launch(program, seed, groups, group_size, inputs, output_shapes, output_dtypes):
    outputs = list(zip(output_shapes, output_dtypes, strict=True))
    request = [struct.pack("4Q", seed, groups, group_size, len(inputs) + len(outputs))]
    for value in inputs:
        assert value.size, "Metal cannot bind an empty buffer"
        request += [struct.pack("3Q", False, value.itemsize, value.size), memoryview(value.flatten().view(mx.uint8))]
    request += [struct.pack("3Q", True, dtype.size, math.prod(shape)) for shape, dtype in outputs]
    answer = np.frombuffer(_run([program], b"".join(map(bytes, request))), np.uint8)
    pieces = np.split(answer, np.cumsum([dtype.size * math.prod(shape) for shape, dtype in outputs])[:-1])
    return [mx.array(piece).view(dtype).reshape(shape) for piece, (shape, dtype) in zip(pieces, outputs, strict=True)]


def _run(command, given=b""):
    result = subprocess.run(command, input=given, capture_output=True, timeout=600)
    if result.returncode:
        raise KernelFault(result.stderr.decode() or f"undefined behaviour (signal {-result.returncode})")
    return result.stdout
