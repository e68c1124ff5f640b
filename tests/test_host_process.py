"""The library leaves its host process as it was, and the command works within a Mac's limit on open files."""

import json
import resource
import subprocess
import sys

import mlx.core as mx
import pytest

from tests.tiny import make_model

HOST = """
import gc, json, logging, os, random, resource, signal, sys, warnings
import mlx.core as mx
import numpy as np

def state():
    return {
        "limits": resource.getrlimit(resource.RLIMIT_NOFILE),
        "setrlimit": id(resource.setrlimit),
        "environment": dict(os.environ),
        "signals": [repr(signal.getsignal(number)) for number in signal.valid_signals()],
        "logging": repr((logging.root.level, logging.root.handlers, logging.root.manager.disable)),
        "warnings": repr(warnings.filters),
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "generators": (hash(random.getstate()), np.random.get_state()[1].tolist(), mx.random.state[0].tolist()),
        "operations": {name: id(value) for name, value in vars(mx.fast).items() if name != "metal_kernel"},
        "paths": (os.getcwd(), sys.path.copy()),
        "finders": [repr(finder) for finder in sys.meta_path if "edgespec" in type(finder).__module__.split(".")],
    }

resource.setrlimit(resource.RLIMIT_NOFILE, (256, int(sys.argv[2])))
before = state()
import edgespec
with edgespec.load(sys.argv[1], draft=sys.argv[1]) as session:
    session.chat().send("Hi", max_tokens=2)
    print(json.dumps([before, state()]))
"""


@pytest.mark.parametrize("hard", [256, 8192])
def test_importing_loading_and_answering_change_nothing_global(tiny, hard):
    hard = min(hard, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    unfused = tiny(model_type="helium", attention_bias=False, mlp_bias=False)  # so that `mx.fast` is switched
    done = subprocess.run([sys.executable, "-c", HOST, unfused, str(hard)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = json.loads(done.stdout)
    assert after == before and after["limits"] == [256, hard]


def test_the_command_raises_a_low_soft_limit_for_a_model_of_many_files(tmp_path):
    whole = make_model(tmp_path / "model", num_hidden_layers=8) / "model.safetensors"
    weights = mx.load(str(whole))
    for number, (name, tensor) in enumerate(weights.items()):
        mx.save_safetensors(str(whole.with_stem(f"model-{number}")), {name: tensor})
    whole.unlink()
    limited = ["sh", "-c", f'ulimit -S -n {len(weights) - 8} && exec "$@"', "sh"]
    command = [*limited, sys.executable, "-m", "edgespec", "generate", "Hi", "-m", whole.parent, "--max-tokens", "2"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stderr
