"""A process that a test starts runs on Metal as the tests' own does."""

import os
import subprocess
import sys

import pytest

LOAD_AS_ON_A_MAC = """
import sys
import mlx.core as mx
from edgespec.models.model import load_model
from edgespec.models import exactness

mx.metal.is_available = lambda: True
exactness.remembered_finding = lambda *arguments, **options: sys.exit("checked")
print(load_model(sys.argv[1], exact=None, progress=print).backend.name)
"""


@pytest.mark.parametrize("in_tests", [True, False])
def test_only_outside_the_tests_does_a_first_load_check_exact_rows(tiny, in_tests):
    environment = os.environ | {"EDGESPEC_BACKEND": "metal"} | ({} if in_tests else {"PYTHONPATH": ""})
    command = [sys.executable, "-c", LOAD_AS_ON_A_MAC, tiny()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.stderr, done.stdout.endswith("metal\n")) == (("", True) if in_tests else ("checked\n", False))
