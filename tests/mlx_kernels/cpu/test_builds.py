"""The kernels for Arm under an emulator, and for this machine with their memory watched."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import edgespec.mlx_kernels
from tests.mlx_kernels.conftest import skip_outside_ci
from tests.models.kernels import needs_kernels

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the native kernels are for Linux only")

SOURCES = Path(edgespec.mlx_kernels.__file__).parent / "cpu"
COMMON = [Path(__file__).with_name("compare.cpp")] + [
    SOURCES / f"{n}.cpp" for n in ("isa", "threads", "packing", "stack")
]
PER_SET = [
    SOURCES / f"{name}.simd.cpp" for name in ("rows", "attention", "delta", "dense", "encoder", "matrix", "quantize")
]
SETS = {
    "x86_64": {"portable": [], "avx2": ["-march=haswell"], "avx512": ["-march=cascadelake"]},
    "aarch64": {"portable": [], "neon": ["-march=armv8.2-a+dotprod"], "i8mm": ["-march=armv8.2-a+dotprod+i8mm"]},
}


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        skip_outside_ci(f"needs {' and '.join(missing)}")


def build(folder, machine, *command):
    command = [*command, "-std=c++20", "-ffp-contract=off", "-fno-strict-aliasing", "-Wno-psabi", f"-I{SOURCES}"]

    def compiled(name, sources, flags=()):
        """Several sources as one, since their headers take longer than they do."""
        text = "".join(f'#include "{source}"\n' for source in sources)
        subprocess.run(
            [*command, *flags, "-c", "-xc++", "-", "-o", folder / f"{name}.o"], input=text, text=True, check=True
        )
        return folder / f"{name}.o"

    objects = [compiled("common", COMMON)]
    for name, flags in SETS[machine].items():
        objects.append(compiled(name, PER_SET, [*flags, f"-DEDGESPEC_ISA={name}", f"-DEDGESPEC_ISA_{name}"]))
    subprocess.run([*command, *objects, "-pthread", "-o", folder / "compare"], check=True)
    return folder / "compare"


def output(*command):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"EDGESPEC_THREADS": "3"})
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()


def test_neon_agrees_with_the_portable_kernels_and_older_arm_cores_get_those(tmp_path):
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    program = build(tmp_path, "aarch64", "aarch64-linux-gnu-g++", "-static")
    assert output("qemu-aarch64", "-cpu", "max", program) == ["portable agrees", "neon agrees", "i8mm agrees"]
    assert output("qemu-aarch64", "-cpu", "cortex-a76", program, "briefly") == ["portable agrees", "neon agrees"]
    assert output("qemu-aarch64", "-cpu", "cortex-a53", program, "briefly") == ["portable agrees"]


def test_odd_shapes_stay_inside_their_buffers(tmp_path):
    need("g++")
    program = build(tmp_path, platform.machine(), "g++", "-fsanitize=address", "--param=asan-stack=0")
    assert output(program)[0] == "portable agrees"


@needs_kernels
def test_the_installed_kernels_stay_inside_their_buffers(tmp_path, monkeypatch):
    need("g++")
    output("g++", "-shared", "-fPIC", Path(__file__).with_name("fence.cpp"), "-o", tmp_path / "fence.so")
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "fence.so"))
    models = Path(__file__).parents[2] / "models"
    files = [models / f"test_{name}.py" for name in ("native_layers", "native", "fused")]
    lines = output(sys.executable, "-m", "pytest", "-q", "-m", "not real", "--basetemp", tmp_path / "inner", *files)
    assert " passed" in lines[-1]
