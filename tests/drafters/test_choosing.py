import json

import pytest

import edgespec
from edgespec import InputError, Preset
from tests.gguf_files import llama_tensors, write_llama
from tests.hub import put_in_ollama
from tests.tiny import END, SMOL, SPECIAL, make_model, write_tokenizer


def use_preset(monkeypatch, model, drafter):
    sizes = {"download_bytes": 1, "memory_bytes": 1, "apple_only": False}
    preset = Preset(model=str(model), drafter=str(drafter), bits=8, draft_bits=8, **sizes)
    monkeypatch.setattr("edgespec.models.loading.presets._PRESETS", (preset,))


def test_auto_is_ngrams_and_the_presets_drafter(tiny, monkeypatch):
    assert edgespec.load(tiny()).drafters == ("ngram",)
    use_preset(monkeypatch, tiny(), tiny(seed=1))
    session = edgespec.load()
    assert (session.model, session.drafters, session._model.bits) == (str(tiny()), ("ngram", "model"), 8)


def test_chat_goes_on_with_ngrams_if_the_presets_drafter_fails(tiny, tmp_path, monkeypatch, notices):
    use_preset(monkeypatch, tiny(), tmp_path)
    session = edgespec.load(tiny())
    assert session.drafters == ("ngram",)
    assert session.chat().send("hi", max_tokens=2).tokens
    assert notices() == [f"Drafting with n-grams alone: {tmp_path} is not a model: it has no config.json."]


def test_drafters_combine_and_each_has_its_own_name(tiny):
    assert edgespec.load(tiny(), draft=[tiny(seed=1), "auto", "ngram", tiny(seed=2)]).drafters == (
        "model",
        "ngram",
        "model2",
    )
    with pytest.raises(InputError, match="'none' cannot be combined"):
        edgespec.load(tiny(), draft=["none", "ngram"])


def test_only_another_vocabulary_or_end_token_is_translated(tiny, tmp_path, notices):
    write_tokenizer(make_model(tmp_path / "marks"), special=["<s>", "</s>"])
    write_tokenizer(make_model(tmp_path / "longer"), special=[*SPECIAL, "<pad>"])
    file = make_model(tmp_path / "end") / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token": SPECIAL[0]}))
    edgespec.load(tiny(num_hidden_layers=3), draft=[tmp_path / name for name in ("marks", "longer", "end")])
    said = "Drafting with {}, whose tokenizer is not the target's, so its drafts are translated through text."
    assert notices() == [said.format(tmp_path / name) for name in ("marks", "end")]


@pytest.fixture
def put_on_disk(hub, tmp_path, monkeypatch):
    """Puts a tiny model in an empty Hugging Face cache. Sizes are scaled down to match."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("edgespec.drafters.on_disk._LEAST_BYTES", 1000)
    monkeypatch.setattr("edgespec.drafters.on_disk._SUGGESTED_WEIGHTS", 1000)

    def put(name, *kind, **config):
        repository = tmp_path / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs" / "main").write_text("0" * 40)
        return make_model(repository / "snapshots" / ("0" * 40), *kind, **config)

    return put


def test_auto_prefers_the_targets_family_on_disk_and_else_names_a_model(put_on_disk, notices):
    put_on_disk("acme/Owl-Large", num_hidden_layers=12)
    session = edgespec.load("acme/Owl-Large")
    assert (session.drafters, notices()[-1].split()[-2:]) == (("ngram",), ["pull", SMOL])

    def chosen():
        session.set_draft("auto")
        return session.drafters == ("ngram", "model") and notices()[-1].split()[2].rstrip(",")

    put_on_disk("acme/Owl-Medium", num_hidden_layers=8)
    put_on_disk("else/Wren-Medium", "qwen3", num_hidden_layers=3)
    assert not chosen()  # both are too large to pay
    write_tokenizer(put_on_disk("else/Wren-Small", "qwen3", num_hidden_layers=1), special=["<s>", "</s>"])
    assert chosen() == "else/Wren-Small"
    put_on_disk("acme/Owl2-Small", "qwen3", num_hidden_layers=2)
    assert chosen() == "acme/Owl2-Small"
    alike = put_on_disk("else/Tuned", num_hidden_layers=3)
    assert chosen() == "else/Tuned"
    (alike / "tokenizer.json").write_text("{")
    assert chosen() == "acme/Owl2-Small"
    assert notices()[-2].startswith("A small model on disk cannot draft")


def test_auto_takes_a_small_gguf_on_disk_and_converts_no_other(hub, put_on_disk, tmp_path, home, notices):
    for tag, width in (("small", 64), ("medium", 96), ("large", 256)):
        file = write_llama(tmp_path / f"{tag}.gguf", llama_tensors(width=width))
        put_in_ollama(hub.home / ".ollama/models", f"registry.ollama.ai/library/owl/{tag}", model=file)
    assert edgespec.load(file).drafters == ("ngram", "model")
    assert notices() == ["Drafting with owl:small, which is on disk."]
    assert len(list((home / "cache/gguf").iterdir())) == 2


def test_a_gguf_gets_the_drafter_published_for_its_title_and_a_gguf_of_that_is_not_downloaded(hub, tmp_path):
    hub.publish("us/SmolLM2-135M-Instruct-GGUF", **{"small-Q8_0.gguf": write_llama(tmp_path / "a.gguf").read_bytes()})
    hub.place("us/SmolLM2-135M-Instruct-GGUF")
    titled = write_llama(tmp_path / "b.gguf", metadata={"general.name": "SmolLM3 3B"})
    tuned = write_llama(tmp_path / "c.gguf", metadata={"general.base_model.0.name": "SmolLM3 3B"})
    assert [edgespec.load(file).drafters for file in (titled, tuned)] == [("ngram", "model"), ("ngram",)]
    assert hub.requests == []


@pytest.mark.parametrize(("bits", "asked", "given"), [(None, None, None), (8, None, 6), (4, None, 6), (8, 4, 4)])
def test_a_draft_model_is_quantized_if_its_target_is(tiny, bits, asked, given):
    session = edgespec.load(tiny(), bits=bits, draft=tiny(seed=1), draft_bits=asked)
    assert session._engine.scheduler.drafters["model"].model.bits == given


def test_a_draft_model_with_a_shorter_context_reads_only_the_latest_tokens(tiny):
    session = edgespec.load(tiny(), draft=tiny(seed=1, max_position_embeddings=100))
    settings = {"max_tokens": 40, "logit_bias": {END: -100}}
    sequence = session.sequence(list(range(200)), draft_tokens=2, **settings)
    assert sequence.run().tokens == session.sequence(list(range(200)), draft_tokens=0, **settings).run().tokens
    assert 0 < sequence._handle.state.caches.drafts["model"].export()["span"][1] <= 100
