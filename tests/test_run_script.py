"""./run, in a checkout of links, with stand-ins for Python's venv and pip."""

import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import edgespec

ROOT = Path(__file__).parents[1]
VERSION = f"edgespec {edgespec.__version__}\n"
# With -S it reads no .pth file, as when iCloud Drive has hidden them.
PYTHON = f"""#!/bin/bash
case "$1 $2" in
  "-c "*) exec {shlex.quote(sys.executable)} -S -c "import os, sys; PRETEND; $2" ;;
  "-m venv")
    [ "$3" = --clear ] && rm -rf "$4"
    mkdir -p "${{@: -1}}/bin" && cd "${{@: -1}}/bin" && cp "$0" python && cp "$0" pip && cp "$0" edgespec ;;
  "-m ensurepip") cp "$0" "${{0%/*}}/pip" ;;
  "-m pip") [ -e "${{0%/*}}/pip" ] && echo "pip in $0" >&2 ;;
  *)
    [ "${{0##*/}}" = pip ] && exit
    export PYTHONPATH=$PYTHONPATH:{shlex.quote(sysconfig.get_path("purelib"))}
    {shlex.quote(sys.executable)} -S -P -c "from edgespec_app import __file__; assert __file__" || exit
    exec {shlex.quote(sys.executable)} -S -P -m edgespec "$@" ;;
esac
"""
UNSUITABLE = {
    "old": "sys.version_info = (3, 9, 6)",
    "new": "sys.version_info = (3, 16, 0)",
    "free-threaded": "sys.abiflags = 't'",
    "intel": "os.uname = lambda: ('Darwin', '', '', '', 'x86_64')",
}


def write_python(path, pretend="sys.version_info = (3, 12, 0)"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(PYTHON.replace("PRETEND", pretend))
    path.chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "iCloud Drive" / "edgespec"
    folder.mkdir(parents=True)
    for name in ("run", "pyproject.toml", "CMakeLists.txt", "edgespec", "app"):
        (folder / name).symlink_to(ROOT / name)
    for minor in ("", ".11", ".13", ".14", ".15"):
        write_python(tmp_path / "bin" / f"python3{minor}", UNSUITABLE["old"])
    write_python(tmp_path / "bin" / "python3.12")
    return folder


@pytest.fixture
def run(tmp_path):
    environment = {"PATH": f"{tmp_path / 'bin'}:/usr/bin:/bin"}
    return lambda folder: subprocess.run([folder / "run", "--version"], env=environment, capture_output=True, text=True)


def test_it_sets_up_once_and_needs_no_pth_file(checkout, run):
    first, second = run(checkout), run(checkout)
    assert (first.stdout, second.stdout, second.stderr) == (VERSION, VERSION, "") and "pip in" in first.stderr


@pytest.mark.parametrize("kind", [*UNSUITABLE, "uninstalled"])
def test_an_environment_whose_python_does_not_suit_is_made_again(checkout, run, kind):
    run(checkout)
    python, stale = checkout / ".venv/bin/python", checkout / ".venv/stale"
    stale.touch()
    python.unlink()
    write_python(python, UNSUITABLE[kind]) if kind in UNSUITABLE else python.symlink_to("/no/such/python")
    done = run(checkout)
    assert done.stdout == VERSION and "made again" in done.stderr and not stale.exists()


def test_a_suitable_environment_without_pip_keeps_its_packages(checkout, run):
    for name in ("python", "edgespec"):  # as uv makes it
        write_python(checkout / ".venv/bin" / name)
    (checkout / ".venv/own-package").touch()
    assert run(checkout).stdout == VERSION and (checkout / ".venv/own-package").exists()


def test_a_checkout_that_was_moved_is_installed_again(checkout, run, tmp_path):
    run(checkout)
    (checkout / ".venv/bin/pip").write_text(f"#!{tmp_path}/gone/python\n")  # a script names its Python by its path
    done = run(checkout.rename(tmp_path / "moved"))
    assert done.stdout == VERSION and "made again" in done.stderr


def test_an_environment_that_is_only_linked_to_is_not_cleared(checkout, run, tmp_path):
    write_python(tmp_path / "other/bin/python", UNSUITABLE["old"])
    (checkout / ".venv").symlink_to(tmp_path / "other")
    assert run(checkout).stdout == VERSION and "3, 9, 6" in (tmp_path / "other/bin/python").read_text()


def test_with_no_suitable_python_it_says_which_it_needs_and_deletes_nothing(checkout, run, tmp_path):
    for python in (tmp_path / "bin/python3.12", checkout / ".venv/bin/python"):
        write_python(python, UNSUITABLE["new"])
    done = run(checkout)
    assert done.returncode == 1 and "Python 3.11 to 3.15" in done.stderr and (checkout / ".venv/bin/python").exists()
