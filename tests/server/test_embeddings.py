"""/v1/embeddings and /v1/rerank."""

import threading

import numpy as np
import openai
import pytest

import edgespec
from edgespec.models.encoders.bert import Bert
from tests.encoders import POSITIONS, TEXTS, WIDTH, ids_of, make_embedder, make_reranker
from tests.server.rig import CHAT, ENDLESS, asking, until

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
EMBED = {"model": "own/embedder", "input": "a"}
RANK = {"model": "own/reranker", "query": "q", "documents": TEXTS[:4]}
LARGE = EMBED | {"input": ["a" * 290] * 600}


@pytest.fixture
def rig(hub, new_rig, tmp_path):
    for name, make in (("own/embedder", make_embedder), ("own/reranker", make_reranker)):
        hub.publish(name, make(tmp_path / name))
        hub.place(name)
    yield new_rig(load=edgespec.load)
    assert not hub.requests


@pytest.fixture
def batches(monkeypatch):
    """A list that grows with each batch of an encoder."""
    begun, run = [], Bert.run
    monkeypatch.setattr(Bert, "run", lambda self, texts: begun.append(len(texts)) or run(self, texts))
    return begun


def test_the_openai_client_gets_vectors_for_every_form_of_input(rig):
    with edgespec.load_embedder("own/embedder") as embedder:
        both, first, short = embedder.embed(["ab", "c"]), embedder.embed(["ab"]), embedder.embed(["ab"], dimensions=5)
    asked = [
        ({"input": ["ab", "c"]}, both, 7),  # which the client asks for in base64
        ({"input": ["ab", "c"], "encoding_format": "float", "user": "someone"}, both, 7),
        ({"input": [ids_of("ab"), ids_of("c")]}, both, 7),
        ({"input": "ab"}, first, 4),
        ({"input": ids_of("ab")}, first, 4),
        ({"input": "ab", "dimensions": 5}, short, 4),
    ]
    with rig.client(openai, "OpenAI", "/v1") as client:
        for fields, expected, tokens in asked:
            answer = client.embeddings.create(model="embedder", **fields)
            openai.types.CreateEmbeddingResponse.model_validate(answer.model_dump())
            assert np.array_equal(np.array([each.embedding for each in answer.data], np.float32), expected)
            assert [each.index for each in answer.data] == list(range(len(expected)))
            assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (tokens, tokens)
            assert answer.model == "own/embedder"
    assert len(rig.answer("/embeddings", EMBED | {"encoding_format": "base64"})["data"][0]["embedding"]) == 344
    until(lambda: rig.metrics().get(("edgespec_requests_total", "ok", EMBEDDINGS)) == 7)
    assert rig.metrics()["edgespec_prompt_tokens_total",] == 36
    listed = {model["id"]: model.get("context_length") for model in rig.call("/v1/models").json["data"]}
    assert (listed["own/embedder"], listed["own/reranker"]) == (POSITIONS - 2, None)


def test_reranking_gives_the_best_first(rig):
    with edgespec.load_reranker("own/reranker") as reranker:
        ranked = reranker.rerank("q", TEXTS[:4])
    assert rig.answer(RERANK, RANK)["results"] == [{"index": it.index, "relevance_score": it.score} for it in ranked]
    wrapped = {"documents": [{"text": text} for text in TEXTS[:4]], "top_n": 2, "return_documents": True}
    best = rig.answer(RERANK, RANK | wrapped)["results"]
    assert [each["document"]["text"] for each in best] == [TEXTS[each.index] for each in ranked[:2]]


def test_an_input_that_is_too_long_is_refused_unless_it_may_be_cut(rig):
    for route, body in ((EMBEDDINGS, EMBED | {"input": TEXTS[4]}), (RERANK, RANK | {"documents": TEXTS[4:5]})):
        refused = rig.call(route, body)
        assert (refused.status, refused.json["error"]["code"]) == (400, "context_length_exceeded")
        assert f"tokens, but the model reads {POSITIONS - 2}" in refused.text
        assert rig.answer(route, body | {"truncate": True})["usage"]["total_tokens"] == POSITIONS - 2


def test_bad_requests_are_told_their_fault(rig):
    refused = [
        (EMBEDDINGS, {"model": "own/embedder"}, "input: Field required"),
        (EMBEDDINGS, EMBED | {"input": []}, "at least 1 item"),
        (EMBEDDINGS, EMBED | {"input": 1}, "input: Input should be a valid list"),
        (EMBEDDINGS, EMBED | {"input": [4, "a"]}, "must be a text or a list of token ids"),
        (EMBEDDINGS, EMBED | {"input": [[10**30]]}, "not this model's"),
        (EMBEDDINGS, EMBED | {"input": ["a"] * 2049}, "limit of 2,048"),
        (EMBEDDINGS, EMBED | {"dimensions": WIDTH + 1}, f"from 1 to {WIDTH}"),
        (EMBEDDINGS, EMBED | {"encoding_format": "int8"}, "encoding_format"),
        (EMBEDDINGS, EMBED | {"truncate_prompt_tokens": 9}, "send truncate"),
        (EMBEDDINGS, EMBED | {"model": "text-embedding-3-small"}, "takes an embedder, and tiny-agent is a language"),
        (EMBEDDINGS, EMBED | {"model": "reranker"}, "takes an embedder, and own/reranker is a reranker"),
        (RERANK, RANK | {"documents": [{"image": "a"}]}, "documents[0]"),
        (RERANK, RANK | {"documents": ["a"] * 2049}, "limit of 2,048"),
        (RERANK, RANK | {"model": "embedder"}, "takes a reranker"),
        (CHAT, asking(CHAT, model="embedder"), "takes a language model, and own/embedder is an embedder"),
    ]
    for route, body, words in refused:
        response = rig.call(route, body)
        assert response.status == 400 and words in response.json["error"]["message"], response.text
    assert rig.call(EMBEDDINGS, EMBED, {"x-api-key": None}).status == 401


def test_the_pooling_of_an_encoder_is_not_guessed_until_a_pull_has_shown_that_it_has_none(rig, hub, tmp_path):
    (make_embedder(tmp_path / "bare", architectures=["BertModel"]) / "modules.json").unlink()
    hub.publish("own/bare", tmp_path / "bare")
    hub.place("own/bare")
    refused = rig.call(EMBEDDINGS, EMBED | {"model": "own/bare"})
    assert refused.status != 200 and "edgespec models pull own/bare" in refused.text
    assert not hub.requests
    edgespec.pull_model("own/bare")
    hub.requests.clear()
    assert rig.answer(EMBEDDINGS, EMBED | {"model": "own/bare"})["model"] == "own/bare"


def test_a_reply_goes_on_during_a_large_batch_which_ends_when_its_client_leaves(rig, batches):
    rig.answer(EMBEDDINGS, EMBED)
    during, released = [], threading.Event()
    rig.puppet.before_pass = lambda: during.append(len(batches))
    rig.worker.call(released.wait, 30)
    large, embedder = rig.send(EMBEDDINGS, LARGE), rig.server._pool.loaded["own/embedder"]
    reply = rig.send(CHAT, asking(CHAT, **ENDLESS))
    until(lambda: embedder.busy and rig.session.activity.waiting)
    released.set()
    assert reply.getresponse().status == 200
    large.close()
    until(lambda: not embedder.busy)
    assert 1 < during[-1] <= len(batches) < 200


def test_an_embedder_may_be_the_servers_own_model(hub, tmp_path):
    pool = edgespec.ModelPool()
    with edgespec.Worker() as worker:
        assert worker.call(pool.add, make_embedder(tmp_path / "own")).result().dimensions == WIDTH
        with edgespec.Server(pool, port=0, idle_unload=0) as server:
            server.start(worker)
            with openai.OpenAI(base_url=server.url, api_key="any", max_retries=0) as client:
                for _ in range(2):
                    until(lambda: not pool.loaded)
                    assert client.embeddings.create(model="text-embedding-3-small", input="a").model == "own"
