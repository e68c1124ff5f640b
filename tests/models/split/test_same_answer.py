"""Two or three ranks do all that one process does, with the same results. A launch is slow, so each has many cases."""

import json
import shutil

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

from tests.chat.dialects import write_dialect
from tests.models.split import scenarios as do
from tests.models.split.configs import make_deep_seeing_model, make_family
from tests.models.split.scenarios import assert_same_on_ranks, case
from tests.models.test_weights import write_adapter
from tests.oracle.harness import FIXTURES, Case
from tests.seeing import make_seeing_model
from tests.tiny import write_model


def trained(name, target, scratch, **options):
    folder, draft = Case(FIXTURES / name, target).prepare(scratch / name)
    return case(folder, do.drafts, draft=draft, **options)


def assisted(scratch):
    """Gemma's assistant attends to the caches of the last layers. The fixture's own target shares those."""
    source = FIXTURES / "targets" / "gemma"
    config = json.loads((source / "config.json").read_text()) | {"num_kv_shared_layers": 0}
    folder = write_model(scratch / "gemma", config)
    for file in source.glob("tokenizer*"):
        shutil.copy(file, folder)
    return case(folder, do.drafts, do.attending, draft=FIXTURES / "assistant-trained")


def test_three_ranks_and_two_give_the_results_of_one_process(tiny, tmp_path):
    """The two resume a chat that the three saved."""
    hybrid = make_family(tmp_path / "hybrid", "qwen3_5", 0, mx.bfloat16)
    cases = {
        "recurrent": case(hybrid, do.batch, do.saving, do.damage, do.rollback, bits=4),
        "taps on every rank": trained("dflash-trained", "dense", tmp_path),
    }
    assert_same_on_ranks(3, cases, tmp_path)

    caller, deep = write_dialect(tmp_path / "caller", "tagged"), tiny(num_hidden_layers=4)
    windowed = make_family(tmp_path / "windowed", "gemma3_text", 0, mx.float16)
    convolving = tiny("lfm2", layer_types=("full_attention", "conv"))
    write_adapter(tmp_path / "adapter", deep)  # of the last two layers, which so cannot be fused
    cases = {
        "recurrent": case(hybrid, do.resuming, bits=4),
        "full": case(caller, do.tools, do.constraints, do.reading_ahead, do.preemption, draft="ngram"),
        "windowed": case(windowed, do.by_hand, do.prefixes, do.rollback, kv_bits=8),
        "on disk": case(windowed, do.on_disk, disk_cache_gb=1, prefix_cache_bytes=0),
        "snapshots": case(tiny("mamba2"), do.rollback),
        "attended": assisted(tmp_path),
        "adapted": case(make_quantized(deep, tmp_path / "quantized"), do.rollback, adapter=tmp_path / "adapter"),
        "the last norm": trained("mtp-trained", "hybrid", tmp_path),
        "pictures": case(make_seeing_model(tmp_path / "qwen", "qwen3_5"), do.pictures),
        "plain MLX": case(convolving, do.saving, do.hidden_damage, do.rollback, backend="mlx"),
        "exact rows": case(tiny(dtype=mx.bfloat16), do.rollback, backend="mlx", exact=True),
        "seeing ahead": case(make_deep_seeing_model(tmp_path / "gemma3", "gemma3"), do.pictures, backend="mlx"),
    }
    assert_same_on_ranks(2, cases, tmp_path)


def make_quantized(source, folder):
    """An adapter is not merged into weights that are stored so."""
    module, config = load_model(source)
    nn.quantize(module, bits=8)
    shutil.copytree(source, folder)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(module.parameters())))
    (folder / "config.json").write_text(json.dumps(config | {"quantization": {"bits": 8, "group_size": 64}}))
    return folder
