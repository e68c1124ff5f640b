"""The names that the docs show keep working, and a seed keeps its tokens.

names.json holds the latest release's names. At a release, add to it what `python -m tests.release.names FOLDER` prints.
golden.json is never written again.
"""

import json
import re
from pathlib import Path

import pytest

from edgespec.models.backends import current_backend
from tests.release import golden
from tests.release.names import public_names, python_names

HERE = Path(__file__).parent
NAMES, TOKENS = (json.loads((HERE / name).read_text()) for name in ("names.json", "golden.json"))


def test_released_names_arguments_flags_routes_and_json_fields_are_kept(tiny, tmp_path):
    today = public_names(tiny(), tmp_path)
    assert NAMES and not NAMES.keys() - today.keys()
    lost = [(name, part) for name, parts in NAMES.items() for part in parts if part not in today[name]]
    if current_backend().name == "mlx":  # which has no kernels to list
        lost = [(name, part) for name, part in lost if ".kernels[]" not in part]
    assert not lost


def test_every_name_that_heads_a_row_of_the_python_page_exists(tiny, tmp_path):
    heads = re.findall(r"^\| (`.*?) \|", (HERE.parents[1] / "docs" / "python.md").read_text(), re.MULTILINE)
    documented = set(re.findall(r"`(?:\w+\.)?(\w+)[^`]*`", " ".join(heads)))
    today = python_names(tiny(), tmp_path)
    assert len(documented) > 50
    assert not documented - set(re.findall(r"\w+", str(today)))


@pytest.mark.parametrize("kind", golden.KINDS)
def test_the_native_kernels_give_the_released_tokens(tiny, kind):
    if not current_backend().native:
        pytest.skip("The tokens were recorded on the native kernels.")
    assert golden.replies(tiny(kind)) == TOKENS[kind]
