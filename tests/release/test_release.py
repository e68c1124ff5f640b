"""What each release promised still holds. Each JSON file here was written by a release: never write one again.

Commit 529e112 wrote those with no number. For the next release, add what `python -m tests.release.surface` and
`python -m tests.release.usage FOLDER` print, under the next number.
"""

import hashlib
import json
from pathlib import Path

import pytest

from edgespec.models.backends import current_backend
from tests.release import golden
from tests.release.surface import surface
from tests.release.usage import usage

HERE = Path(__file__).parent
SURFACES, USAGES = (
    {file.stem: json.loads(file.read_text()) for file in sorted(HERE.glob(f"{kind}*.json"))}
    for kind in ("surface", "usage")
)
TOKENS = json.loads((HERE / "golden.json").read_text())
EXAMPLES = {  # the start of each one's SHA-256; tests/test_docs.py runs them
    "batch.py": "86c59ab3e02ad7ad",
    "compare.py": "a9e177b01f8eee14",
    "own_draft.py": "0efd472b32f6375e",
    "resume.py": "e142ddb43de59c5d",
}
CHANGED_DEFAULTS = {("edgespec.load", "wire_memory"): "False"}  # each has its upgrade step in CHANGELOG.md


@pytest.fixture(scope="module")
def today():
    return surface()


def assert_takes(new, old):
    """Every call that `old` took, `new` takes with the same meaning."""
    assert {name: new.get(name) for name in old} == old
    positional = [name for name, each in old.items() if each["kind"] == "POSITIONAL_OR_KEYWORD"]
    assert list(new)[: len(positional)] == positional
    assert all(each["default"] or each["kind"].startswith("VAR") for name, each in new.items() if name not in old)


@pytest.mark.parametrize(("release", "name"), [(key, name) for key, each in SURFACES.items() for name in each["names"]])
def test_a_released_name_keeps_its_members_and_arguments(today, release, name):
    old, new = SURFACES[release]["names"][name], today["names"][name]
    assert new.get("value") == old.get("value")
    assert set(new.get("bases", ())) >= set(old.get("bases", ()))
    promised = {
        argument: each | {"default": CHANGED_DEFAULTS.get((name, argument), each["default"])}
        for argument, each in old.get("parameters", {}).items()
    }
    assert_takes(new.get("parameters", {}), promised)
    for member, parameters in old.get("members", {}).items():
        assert_takes(new["members"][member], parameters)


def test_flags_attributes_routes_and_json_fields_are_kept(tiny, tmp_path):
    used = usage(tiny(), tmp_path)
    promised = [(name, set(parts)) for release in USAGES.values() for name, parts in release.items()]
    lost = [(name, part) for name, parts in promised for part in parts - used.get(name, set())]
    if current_backend().name == "mlx":  # which has no kernels to list
        lost = [(name, part) for name, part in lost if ".kernels[]" not in part]
    assert promised and not lost


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_released_example_is_unchanged(name):
    assert hashlib.sha256((HERE.parents[1] / "examples" / name).read_bytes()).hexdigest().startswith(EXAMPLES[name])


@pytest.mark.parametrize("kind", golden.KINDS)
def test_the_native_kernels_give_the_released_tokens(tiny, kind):
    if not current_backend().native:
        pytest.skip("The tokens were recorded on the native kernels.")
    assert golden.replies(tiny(kind)) == TOKENS[kind]
