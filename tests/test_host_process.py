"""The library leaves its host process as it was, and the command works within a Mac's limit on open files."""

import json
import logging
import resource
import subprocess
import sys
import threading

import mlx.core as mx
import pytest

from edgespec.models.host import harmless_imports, quietly
from edgespec.models.tokenizer import Tokenizer
from tests.seeing import make_seeing_model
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


FIRST_USE = """
import logging, os, random, sys
import edgespec

before = random.getstate(), dict(os.environ)
from edgespec.models.model import load_model
load_model(sys.argv[1], progress=lambda _: None).vision.marker
assert (random.getstate(), dict(os.environ)) == before
assert logging.getLogger("transformers").level == logging.WARNING
"""


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_transformers_comes_in_silently_and_keeps_its_verbosity_at_any_start(tmp_path, monkeypatch, family):
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "warning")
    monkeypatch.delenv("TRANSFORMERS_NO_ADVISORY_WARNINGS", raising=False)
    command = [sys.executable, "-c", FIRST_USE, make_seeing_model(tmp_path / "model", family)]
    for _ in ("first start", "later start"):
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("guard", [harmless_imports, quietly])
def test_two_threads_that_load_at_once_leave_the_host_as_it_was(guard):
    def state():
        return resource.setrlimit, logging.getLogger("transformers").level

    def second():
        with guard():
            entered.set()
            first_has_left.wait()

    import transformers  # noqa: F401 (its first import sets the level)

    before, entered, first_has_left = state(), threading.Event(), threading.Event()
    with guard():
        (thread := threading.Thread(target=second)).start()
        entered.wait(0.2)  # in vain, if the two take turns
    first_has_left.set()
    thread.join()
    assert state() == before


HOSTS_OWN = """
import sys
import edgespec

def answer():
    with edgespec.load(sys.argv[1], draft=None) as session:
        return session.chat().send("Hi", max_tokens=2, temperature=0).text

{}
import mlx_lm.models.llama, mlx_lm.tuner.lora
from mlx_lm import generate, load
model, tokenizer = load(sys.argv[1])
assert type(model) is mlx_lm.models.llama.Model and mlx_lm.tuner.lora.LoRALinear and mlx_lm.tuner.train
assert isinstance(generate(model, tokenizer, "Hi", max_tokens=1), str) and callable(mlx_lm.convert)
assert type(mlx_lm) is type(sys) and mlx_lm.utils.TokenizerWrapper is type(tokenizer)
answer()
"""


@pytest.mark.parametrize(
    "opening",
    [
        "import mlx_lm; answer()",
        "answer(); import mlx_lm; assert 'stream_generate' in dir(mlx_lm)",
        "answer(); import inspect, mlx_lm; inspect.getsource(mlx_lm); assert 'transformers' not in sys.modules",
        "answer(); from mlx_lm import *; stream_generate, __version__",
        "answer(); from mlx_lm.generate import generate_step",
        "answer(); import mlx_lm; mlx_lm.batch_generate = None; mlx_lm.load; assert not mlx_lm.batch_generate",
    ],
)
def test_the_host_has_the_whole_of_mlx_lm_whenever_it_imports_it(tiny, opening):
    Tokenizer(tiny())  # so that the host's start is a later one
    done = subprocess.run([sys.executable, "-c", HOSTS_OWN.format(opening), tiny()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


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
