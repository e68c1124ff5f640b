"""A later start imports nothing that a first token does not need."""

import json
import subprocess
import sys

import pytest

import edgespec

UNNEEDED = {"transformers", "mlx_lm.utils", "huggingface_hub.utils", "rich", "PIL.Image", "prometheus_client", "torch"}
PROGRAM = """
import gc, json, sys
from edgespec.cli.main import main
import edgespec.server.server
try:
    main()
finally:
    print(json.dumps([list(sys.modules), gc.isenabled()]), file=sys.stderr)
"""


@pytest.mark.parametrize("flags", [["--bits", "8"], ["--regex", "[a-z]+"]])
def test_a_later_start_answers_without_transformers(tiny, hub, either_backend, flags):
    hub.publish("owner/model", tiny())
    edgespec.load("owner/model", draft=None).close()
    command = ["generate", "Hi", "-m", "owner/model", "--draft", "owner/model", "--max-tokens", "2", *flags]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, *command], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    imported, collects_garbage = json.loads(done.stderr.splitlines()[-1])
    assert "mlx_lm.models.llama" in imported and not UNNEEDED.intersection(imported)
    assert collects_garbage
