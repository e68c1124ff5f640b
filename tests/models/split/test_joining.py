"""What the ranks refuse, and what a pool and a server refuse beside a split. One launch tries it all."""

import contextlib
import json
import os
from http.client import HTTPConnection
from pathlib import Path
from unittest import mock

import mlx.core as mx
import pytest

import edgespec
from edgespec.models.tokenizer import Tokenizer
from tests import ranks
from tests.encoders import make_embedder


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except edgespec.EdgespecError as error:
        return f"{type(error).__name__}: {error}"
    except SystemExit:  # on a later rank
        pass
    return None


def on_rank(rank, change):
    return change if ranks.rank() == rank else contextlib.nullcontext()


def mismatches(model, other):
    def loading(name=model, **options):
        return refusal(edgespec.load, name, distributed=True, **options)

    rank, seen = ranks.rank(), {}
    with on_rank(1, mock.patch.object(edgespec, "__version__", "0.0.1")):
        seen["version"] = loading()
    with on_rank(1, mock.patch("edgespec.models.split.matching.current_backend")) as backend:
        if backend:
            backend().name = "other"
        seen["back end"] = loading()
    seen["model"] = loading(other if rank == 1 else model)
    seen["options"] = loading(kv_bits=8 if rank == 1 else None)
    seen["missing"] = loading(f"{model}/absent" if rank == 1 else model)
    with (
        mock.patch("edgespec.models.split.loading.total_memory", lambda: 10**9),
        mock.patch("edgespec.models.split.sharing.MOST_WEIGHTS_SHARE", 0),
    ):
        seen["one machine"] = loading()
        with mock.patch("psutil.boot_time", lambda: rank):
            seen["namesakes"] = loading()
    return seen


def post(server, route, **body):
    with contextlib.closing(HTTPConnection(server.url.removeprefix("http://"), timeout=ranks.SECONDS)) as client:
        client.request("POST", route, json.dumps(body))
        return json.load(client.getresponse())


def pooled(model, other, embedder):
    """On a machine that the whole model would not fit, and where no other model fits beside its share."""
    if ranks.rank():
        return refusal(edgespec.load, model, distributed=True)
    pool, seen = edgespec.ModelPool(), {}
    with edgespec.Worker() as worker, mock.patch("edgespec.chat.residents.usable_memory", lambda: 1):
        with mock.patch("edgespec.models.model.total_memory", lambda: 1):
            seen["whole"] = refusal(pool.check, model)
            checked = pool.check(model, distributed=True)
        session = worker.call(pool.load, checked).result()
        seen["switch"] = worker.call(refusal, pool.switch, other).result()
        seen["add"] = worker.call(refusal, pool.add, other).result()
        seen["idle"] = refusal(edgespec.Server, pool, port=0, idle_unload=1)
        worker.call(pool.add, embedder).result()
        with edgespec.Server(pool, port=0).start(worker) as server:
            asked = {"prompt": "Hello", "stream": False, "keep_alive": 0, "options": {"num_predict": 2}}
            seen["answered"] = post(server, "/api/generate", model="any", **asked)["done"]
            seen["unload"] = post(server, "/api/generate", model=Path(pool.model).name, keep_alive=0)
            seen["embedded"] = len(post(server, "/v1/embeddings", model="embedder", input=["a", "b"])["data"])
        seen["open"] = pool.split is session
        worker.call(pool.close).result()
    return seen


def garbled(model):
    """Rank 1 is a peer that speaks something else."""
    if ranks.rank() == 1:
        mx.eval(mx.distributed.send(mx.arange(4, dtype=mx.int64), 0, stream=mx.cpu))
        return None
    return [refusal(edgespec.load, model, distributed=True) for _ in range(2)]


def everything(model, other, embedder):
    return mismatches(model, other) | (pooled(model, other, embedder) or {}) | {"garbled": garbled(model)}


@pytest.fixture(scope="module")
def seen(tiny, tmp_path_factory):
    embedder = tmp_path_factory.mktemp("split") / "embedder"
    make_embedder(embedder)
    models = tiny(), tiny(seed=1), embedder
    Tokenizer(models[0])  # or each rank would import Transformers to convert it
    return ranks.on_ranks(2, everything, *models, environments=[ranks.ONE_THREAD] * 2)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("version", "ModelError: Rank 1 has edgespec 0.0.1, and rank 0 has "),
        ("back end", "ModelError: Rank 1 has the back end other, and rank 0 has "),
        ("model", "ModelError: Rank 1 has the model files "),
        ("options", "ModelError: Rank 1 has kv_bits 8, and rank 0 has unset."),
        ("missing", "ModelError: On rank 1: "),
    ],
)
def test_a_mismatch_names_the_rank(seen, case, words):
    assert seen[case].startswith(words)


def test_a_model_too_big_for_all_the_ranks_is_refused_with_each_machine_counted_once(seen):
    assert "these 2 ranks have 1.0 GB" in seen["one machine"]
    assert "these 2 ranks have 2.0 GB" in seen["namesakes"]


def test_a_pool_takes_a_split_that_is_too_big_for_one_machine(seen):
    assert "--distributed" in seen["whole"]
    assert seen["answered"] is True


def test_a_split_is_the_only_language_model_and_is_never_unloaded(seen):
    assert "can load no other model" in seen["switch"]
    assert "can load no other model" in seen["add"]
    assert "leave out idle_unload" in seen["idle"]
    assert "cannot be unloaded" in seen["unload"]["error"]
    assert (seen["embedded"], seen["open"]) == (2, True)


def test_a_peer_that_sends_a_bad_frame_is_named_and_ends_the_launch(seen):
    first, second = seen["garbled"]
    assert first.startswith("RankError: Rank 1 sent a frame that cannot be read")
    assert "have lost a rank" in second


def test_a_split_needs_ranks(tiny):
    assert "MLX_RANK" not in os.environ
    with pytest.raises(edgespec.InputError, match=r"mlx\.launch"):
        edgespec.load(tiny(), distributed=True)
