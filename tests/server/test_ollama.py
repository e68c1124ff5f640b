"""Ollama's dialect, through the `ollama` package and as plain HTTP."""

import json
import os
import shutil
from contextlib import ExitStack
from datetime import UTC, datetime
from unittest import mock

import mlx.core as mx
import numpy as np
import ollama
import pytest

import edgespec
from edgespec.server import exchange
from tests.encoders import make_embedder
from tests.seeing import make_seeing_model
from tests.server.rig import CHAT, KEY, TEMPLATE, WEATHER, asking, called, until
from tests.server.test_bodies import DATA_URL, PNG, picture
from tests.tiny import END, with_longrope

OLLAMA_CHAT, GENERATE = "/api/chat", "/api/generate"
HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"num_predict": 6, "logit_bias": {END: -100}}


@pytest.fixture
def client():
    """Makes a client that knows of no address or key but a rig's."""
    with ExitStack() as clients:

        def connect(rig):
            with mock.patch.dict(os.environ, clear=True):
                made = ollama.Client(rig.server.url, headers={"authorization": f"Bearer {KEY}"}, trust_env=False)
            return clients.enter_context(made)

        yield connect


def tool(name):
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": WEATHER}}


def test_a_chat_is_the_same_whole_streamed_and_in_another_dialect(rig, client):
    sampling = {"temperature": 0.9, "seed": 3, "top_k": 20, "repeat_penalty": 1.3}
    request = {"messages": HELLO, "options": SHORT | sampling, "logprobs": True, "top_logprobs": 2}
    whole, parts = client(rig).chat("any", **request), list(client(rig).chat("any", stream=True, **request))
    other = rig.answer(CHAT, asking(CHAT, logit_bias={END: -100}, **sampling))
    assert whole.message.content == other["choices"][0]["message"]["content"] != ""
    assert "".join(part.message.content for part in parts) == whole.message.content
    assert [part.done for part in parts] == [False] * 6 + [True]
    assert [entry.token for part in parts[:-1] for entry in part.logprobs] == [entry.token for entry in whole.logprobs]
    assert [len(entry.top_logprobs) for entry in whole.logprobs] == [2] * 6
    for last in (whole, parts[-1]):
        assert (last.model, last.done_reason, last.eval_count) == ("tiny-agent", "length", 6)
        assert last.prompt_eval_count == other["usage"]["prompt_tokens"]
        assert last.total_duration >= max(last.prompt_eval_duration, last.load_duration) > 0 < last.eval_duration


def test_it_streams_lines_unless_told_not_to(rig):
    rig.say("Hi there")
    response = rig.call(GENERATE, {"prompt": "Hello", "format": "", "options": {"stop": ["there"]}})
    lines = [json.loads(line) for line in response.text.splitlines()]
    assert response.headers["content-type"] == "application/x-ndjson"
    assert ("".join(line["response"] for line in lines), lines[-1]["done_reason"]) == ("Hi ", "stop")


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"num_predict": -1, "seed": -1, "repeat_last_n": -1, "num_gpu": 1, "stream": True}, {}),
        ({"repeat_penalty": 1.2, "repeat_last_n": 64}, {"repetition_penalty": 1.2, "penalty_window": 64}),
        ({"repeat_penalty": 1.2, "repeat_last_n": 0}, {"repetition_penalty": 1.0}),
    ],
)
def test_options_are_settings(rig, client, options, settings):
    rig.say("Hi")
    client(rig).chat("any", HELLO, options=options)
    expected = {"max_tokens": None, "seed": None, "penalty_window": None} | settings
    assert {name: rig.submitted[-1].get(name) for name in expected} == expected


def test_an_option_that_cannot_be_honoured_is_said(rig, client, notices):
    client(rig).chat("tiny-agent", HELLO, think=False, options=SHORT | {"num_ctx": 4, "mirostat": 2, "typical_p": 1.0})
    assert [notice.split()[2] for notice in notices()] == ["num_ctx", "mirostat"]


def test_calls_are_objects_and_results_find_their_calls_by_name(rig, client):
    rig.say(called("weather", city="Oslo") + called("time", city="Lima"))
    tools = [tool("weather"), tool("time")]
    message = client(rig).chat("any", HELLO, tools=tools).message
    streamed = client(rig).chat("any", HELLO, tools=tools, stream=True)
    assert [call for part in streamed for call in part.message.tool_calls or ()] == message.tool_calls
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    assert calls == [("weather", {"city": "Oslo"}), ("time", {"city": "Lima"})]
    rig.say("Done")
    results = [
        {"role": "tool", "tool_name": name, "content": said} for name, said in (("time", "Noon"), ("weather", "Rain"))
    ]
    assert client(rig).chat("any", [*HELLO, message, *results], tools=tools).message.content == "Done"
    assert rig.prompt().index('"Lima"') < rig.prompt().index("Rain") < rig.prompt().index("Noon")


def test_thinking_is_kept_apart_and_can_be_turned_off(rig, client):
    rig.say("<think>Hmm</think>Yes")
    message = client(rig).chat("any", HELLO, think=True).message
    generated = client(rig).generate("any", "Hello", think="low")
    assert (message.thinking, message.content) == (generated.thinking, generated.response) == ("Hmm", "Yes")
    assert rig.submitted[-1]["think_budget"] == 1024
    rig.say("No")
    client(rig).chat("any", [*HELLO, message, *HELLO], think=False)
    assert "<think>Hmm</think>Yes" in rig.prompt()
    assert rig.prompt().endswith("<think></think>")


def test_format_holds_the_answer(rig, client):
    schema = {**WEATHER, "properties": {"city": {"enum": ["Oslo", "Lima"]}}}
    answer = client(rig).chat("any", HELLO, format=schema, think=False).message.content
    assert json.loads(answer) in ({"city": "Oslo"}, {"city": "Lima"})
    assert client(rig).generate("any", "Hello", format="json", think=False, options=SHORT).response.startswith("{")


def test_generate_uses_the_template_unless_it_is_raw_or_fills_a_gap(rig, client):
    client(rig).generate("any", "Hello", system="Be brief.", options=SHORT)
    assert "system\nBe brief.<|im_end|>\n<|im_start|>user\nHello" in rig.prompt()
    raw = client(rig).generate("any", "Hello", raw=True, options=SHORT)
    assert raw.prompt_eval_count == len(rig.session.encode("Hello"))
    gap = client(rig).generate("any", "a", suffix="b", options=SHORT)
    assert gap.prompt_eval_count == len(rig.session.encode("<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"))


def test_a_picture_reaches_the_model(new_rig, client, tmp_path):
    rig = new_rig(make_seeing_model(tmp_path))
    rig.answer(CHAT, picture(CHAT, DATA_URL))
    client(rig).chat("any", [HELLO[0] | {"images": [PNG]}], options=SHORT)
    client(rig).generate("any", "Hello", images=[PNG], options=SHORT)
    first, *others = (request["messages"][-1] for request in rig.submitted)
    assert [(message.content, message.images) for message in others] == [("Hello", first.images)] * 2
    assert "vision" in client(rig).show("any").capabilities


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (OLLAMA_CHAT, {"messages": [{"role": "user", "content": "word " * 9000}]}, "context length is 8192"),
        (OLLAMA_CHAT, {"messages": [HELLO[0] | {"images": ["not base64"]}]}, "messages[0].images[0]: "),
        (GENERATE, {"images": ["AAAA"]}, "images[0]: "),
        (OLLAMA_CHAT, {"messages": [7]}, "messages[0]"),
        (OLLAMA_CHAT, {"format": "xml"}, "format"),
        (OLLAMA_CHAT, {"think": 1}, "think"),
        (OLLAMA_CHAT, {"keep_alive": "soon"}, "keep_alive"),
        (OLLAMA_CHAT, {"options": []}, "options"),
        (OLLAMA_CHAT, {"options": {"temperature": "hot"}}, "temperature"),
        (GENERATE, {"template": "{{ .Prompt }}"}, "raw"),
        (GENERATE, {"context": [1, 2]}, "/api/chat"),
        (GENERATE, {"raw": True, "system": "Be brief."}, "system"),
        (GENERATE, {"raw": True, "images": ["AAAA"]}, "images"),
    ],
)
def test_a_refusal_is_one_string_that_names_the_cause(rig, route, fields, cause):
    refusal = rig.call(route, {"messages": HELLO, "prompt": "Hello"} | fields)
    assert (refusal.status, list(refusal.json)) == (400, ["error"])
    assert cause in refusal.json["error"]


def test_routes_that_would_change_the_disk_name_the_command(rig, client):
    for call, command in [
        ("pull", "edgespec models pull"),
        ("delete", "edgespec models rm"),
        ("create", "edgespec serve"),
    ]:
        with pytest.raises(ollama.ResponseError, match=command):
            getattr(client(rig), call)("us/other")
    assert rig.call("/api/tags", headers={"x-api-key": None}).status == 401


@pytest.mark.parametrize("stream", [True, False])
def test_a_slow_answer_has_no_empty_line(rig, monkeypatch, stream):
    monkeypatch.setattr(exchange, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(exchange, "PATIENCE_SECONDS", 0.01)
    rig.puppet.going.clear()
    response = rig.send(OLLAMA_CHAT, {"messages": HELLO, "stream": stream, "options": SHORT}).getresponse()
    beat = response.read(1)
    rig.puppet.going.set()
    lines = [json.loads(line) for line in (beat + response.read()).splitlines()]
    assert [line["done"] for line in lines] == [False] * (len(lines) - 1) + [True]


def test_a_failure_in_a_stream_is_raised_by_the_client(rig, client):
    rig.puppet.fault = MemoryError()
    with pytest.raises(ollama.ResponseError, match="memory"):
        list(client(rig).chat("any", HELLO, stream=True))


def test_models_are_listed_and_shown_without_being_loaded(hub, new_rig, client, tiny):
    hub.publish("us/other", other := tiny(max_position_embeddings=512))
    hub.place("us/other")
    rig = new_rig(load=edgespec.load)
    listed = client(rig).list().models
    assert [model.model for model in listed] == ["tiny-agent:latest", "us/other:latest"]
    assert all(model.size and model.modified_at and model.details.family == "llama" for model in listed)
    shown = [client(rig).show(model.model) for model in listed]
    assert [it.modelinfo["llama.context_length"] for it in shown] == [8192, 512]
    count = sum(array.size for array in mx.load(str(other / "model.safetensors")).values())
    assert (shown[0].template, shown[1].modelinfo["general.parameter_count"]) == (TEMPLATE, count)
    assert listed[1].details.parameter_size == f"{count / 1000:.0f}K"
    assert [set(it.capabilities) for it in shown] == [{"completion", "tools", "thinking"}, {"completion"}]
    assert [(it.model, it.context_length) for it in client(rig).ps().models] == [("tiny-agent:latest", 8192)]
    assert rig.answer(CHAT, asking(CHAT, model=listed[1].model))["model"] == "us/other"
    assert rig.call("/api/version").json["edgespec"] == edgespec.__version__


def test_a_quantized_model_has_as_many_parameters_as_its_source(hub, new_rig, tiny, tmp_path):
    folder = shutil.copytree(source := tiny(), tmp_path / "quantized")
    weights, layer = mx.load(str(source / "model.safetensors")), "model.layers.0.self_attn.q_proj"
    count = sum(array.size for array in weights.values())
    for path, bits in (("model.embed_tokens", 4), (layer, 6)):
        names = [f"{path}.{part}" for part in ("weight", "scales", "biases")]
        weights |= dict(zip(names, mx.quantize(weights[names[0]], 32, bits), strict=True))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    quantization = {"quantization": {"bits": 4, "group_size": 32, layer: {"bits": 6, "group_size": 32}}}
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | quantization))
    hub.publish("us/quantized", folder)
    hub.place("us/quantized")
    shown = new_rig(load=edgespec.load).answer("/api/show", {"model": "us/quantized"})
    assert shown["model_info"]["general.parameter_count"] == count


def test_a_model_with_longrope_shows_the_context_that_it_would_be_loaded_with(hub, new_rig, client, tmp_path):
    hub.publish("us/phi", with_longrope(tmp_path / "phi", "phi3", 2, 9))
    hub.place("us/phi")
    assert client(new_rig(load=edgespec.load)).show("us/phi").modelinfo["phi3.context_length"] == 32


def test_keep_alive_loads_keeps_and_unloads(hub, new_rig, client, tiny):
    hub.publish("us/other", tiny())
    hub.place("us/other")
    connected = client(new_rig(load=edgespec.load))

    def minutes_left():
        found = [it.expires_at for it in connected.ps().models if it.model == "us/other:latest"]
        return round((found[0] - datetime.now(UTC)).total_seconds() / 60) if found else None

    for keep_alive, minutes in [("1h30m", 90), (600, 10), ("1200000ms", 20), ("300", 5)]:
        assert connected.generate("us/other", keep_alive=keep_alive).done_reason == "load"
        assert minutes_left() == minutes
    connected.chat("us/other", HELLO, options=SHORT, keep_alive="-1m")
    assert minutes_left() > 10**6
    assert connected.chat("us/other", keep_alive=0).done_reason == "unload"
    assert minutes_left() is None
    assert connected.generate("us/other", "Hello", options=SHORT, keep_alive="0s").eval_count == 6
    until(lambda: minutes_left() is None)


@pytest.mark.parametrize("name", ["mistyped", "us/mistyped"])
def test_stopping_an_unknown_model_unloads_no_other(new_rig, client, name):
    connected = client(new_rig(load=edgespec.load))
    for stop in (connected.generate, connected.chat):
        with pytest.raises(ollama.ResponseError, match=f"'{name}' was not found") as refusal:
            stop(name, keep_alive=0)
        assert refusal.value.status_code == 404 and len(connected.ps().models) == 1


def test_embed_gives_unit_vectors_and_cuts_only_if_asked(hub, new_rig, client, tmp_path):
    folder = make_embedder(tmp_path / "embedder")
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    hub.publish("us/embedder", folder)
    hub.place("us/embedder")
    connected, name = client(new_rig(load=edgespec.load)), "us/embedder:latest"
    shown = connected.show(name)
    assert (shown.capabilities, shown.modelinfo["bert.context_length"]) == (["embedding"], 20)
    with edgespec.load_embedder(folder) as embedder:
        plain = embedder.embed(["ab", "c"])
    answer = connected.embed(name, ["ab", "c"], keep_alive="1h")
    assert np.allclose(answer.embeddings, plain / np.linalg.norm(plain, axis=1, keepdims=True), atol=1e-5)
    assert (answer.model, answer.prompt_eval_count) == ("us/embedder", 7)
    [loaded] = [model for model in connected.ps().models if model.model == name]
    assert round((loaded.expires_at - datetime.now(UTC)).total_seconds() / 60) == 60
    [short] = connected.embed(name, "ab", dimensions=5).embeddings
    assert np.allclose(short, plain[0, :5] / np.linalg.norm(plain[0, :5]), atol=1e-5)
    assert np.allclose(connected.embeddings(name, "c").embedding, plain[1], atol=1e-5)
    assert connected.embed(name).embeddings == connected.embeddings(name).embedding == []
    assert connected.embed(name, "a" * 50, truncate=True).prompt_eval_count == 20
    for model, text, cause in [(name, "a" * 50, "truncate"), ("nomic-embed-text", "a", "takes an embedder")]:
        with pytest.raises(ollama.ResponseError, match=cause):
            connected.embed(model, text)
