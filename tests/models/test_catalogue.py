"""Listing, naming, searching for and removing models."""

import json
import shutil

import pytest

import edgespec
from edgespec import ModelError
from edgespec.models.catalogue.facts import abilities_of
from edgespec.models.loading.hub import fetch
from edgespec.models.machine import total_memory

ABLE = "{% if tools %}{{ tools }}{% endif %}{% if enable_thinking %}<think>{% endif %}"


def cached(hub, name, folder, **extra):
    hub.publish(name, folder, **extra)
    return hub.place(name)


def in_lm_studio(hub, name, folder, root=".lmstudio/models"):
    return shutil.copytree(folder, hub.home / root / name)


def test_a_listed_model_says_what_it_can_do(hub, tiny):
    cached(hub, "owner/plain", tiny())
    cached(hub, "owner/Qwen3-4B-4bit", tiny(), chat_template__jinja=ABLE.encode())
    cached(hub, "owner/headed", tiny(), mtp__safetensors=b"")
    cached(hub, "owner/encoder", tiny(), config__json=b'{"architectures": ["BertModel"]}')
    cached(hub, "owner/damaged", tiny(), config__json=b"{")
    assert {model.name: (model.abilities, model.drafter, model.fit) for model in edgespec.local_models()} == {
        "owner/plain": ((), "", "fits"),
        "owner/Qwen3-4B-4bit": (("thinks", "calls tools"), "deepseek-ai/dspark_qwen3_4b_block7", "fits"),
        "owner/headed": ((), "mtp", "fits"),
    }


def test_sight_needs_a_known_family_and_its_tower():
    assert abilities_of({"model_type": "gemma3"}, "", has_tower=True) == ("sees",)
    assert abilities_of({"model_type": "gemma3"}, "Use no tools, and think.", has_tower=False) == ()
    assert abilities_of({"model_type": "llava"}, "", has_tower=True) == ()


@pytest.mark.parametrize("root", [".lmstudio/models", ".cache/lm-studio/models", "pointed/models", "chosen"])
def test_a_model_of_lm_studio_is_listed_and_loads_by_name_but_is_not_deleted(hub, tiny, root):
    folder = in_lm_studio(hub, "owner/Studied", tiny(), root)
    if root == "pointed/models":
        (hub.home / ".lmstudio-home-pointer").write_text(f"\ufeff{hub.home / 'pointed'}\r\n")
    if root == "chosen":
        (hub.home / ".lmstudio").mkdir()
        (hub.home / ".lmstudio/settings.json").write_text(json.dumps({"downloadsFolder": str(hub.home / root)}))
    assert [(model.name, model.source) for model in edgespec.local_models()] == [("owner/Studied", "LM Studio")]
    assert (fetch("owner/Studied"), fetch("studied"), hub.requests) == (folder, folder, [])
    with pytest.raises(ModelError, match="belongs to LM Studio"):
        edgespec.remove_model("Studied")


def test_a_model_in_both_places_is_listed_twice_and_loads_from_the_cache(hub, tiny):
    folder, copy = cached(hub, "owner/tiny", tiny()), in_lm_studio(hub, "owner/tiny", tiny())
    assert ([model.name for model in edgespec.local_models()], fetch("tiny")) == (["owner/tiny", str(copy)], folder)


def test_a_short_name_works_wherever_an_id_does(hub, tiny):
    cached(hub, "owner/Target", tiny())
    cached(hub, "owner/Small", tiny(seed=1))
    session = edgespec.load("Target", draft="small")
    assert (session.model, session.drafters, hub.requests) == ("owner/Target", ("model",), [])
    edgespec.set_default_model("target")
    assert edgespec.default_model() == "owner/Target"
    edgespec.set_default_model("Qwen3-8B-8bit")  # a preset that is not on disk
    assert edgespec.default_model() == "mlx-community/Qwen3-8B-8bit"


@pytest.mark.parametrize(
    ("name", "advice"),
    [("twin", "may mean a/twin or b/twin"), ("Llama-3", "Did you mean a/Llama-3-8B?"), ("other", "as owner/name")],
)
def test_a_short_name_that_means_no_one_model_is_refused_without_advice_to_log_in(hub, tiny, name, advice):
    for each in ("a/twin", "b/twin", "a/Llama-3-8B"):
        cached(hub, each, tiny())
    with pytest.raises(ModelError) as refusal:
        edgespec.load(name)
    assert advice in str(refusal.value) and "login" not in str(refusal.value)


def test_removing_touches_only_the_model_named(hub, tiny):
    for name in ("a/tiny", "a/tiny-2", "b/copy"):  # all at one commit, as copies of a repository are
        cached(hub, name, tiny())
    cached(hub, "a/encoder", tiny(), config__json=b'{"architectures": ["BertModel"]}')
    edgespec.set_default_model("a/tiny")
    before = set(hub.cache.rglob("*"))
    for name in ("a/tin", "a/*", "", ".", "a/encoder", str(tiny()), str(hub.cache)):
        with pytest.raises(ModelError):
            edgespec.remove_model(name)
    edgespec.remove_model("tiny")
    assert set(hub.cache.rglob("*")) == {path for path in before if "models--a--tiny" not in path.parts}
    assert edgespec.default_model() == edgespec.recommended_preset().model


def test_a_search_gives_sizes_and_abilities_of_models_that_can_be_loaded(hub, tiny):
    config = json.dumps({"chat_template": ABLE}).encode()
    for name, share in (("a/Qwen3-8B-4bit", 0.1), ("a/Qwen-tight", 0.8), ("a/Qwen-huge", 2), ("a/Qwen-speech", 0.1)):
        hub.publish(name, tiny(), tokenizer_config__json=config)
        hub.sizes[name] = int(share * total_memory())
    hub.tasks["a/Qwen-speech"] = "text-to-speech"
    hub.publish("a/Qwen-empty", README__md=b"")
    found = edgespec.search_models(" qwen ")
    assert [model.fit for model in found] == ["fits", "tight", "too big"]
    assert (found[0].abilities, found[0].drafter) == (("thinks", "calls tools"), "deepseek-ai/dspark_qwen3_8b_block7")
    assert found[0].size_bytes > found[0].memory_bytes == hub.sizes["a/Qwen3-8B-4bit"]
    assert edgespec.search_models("qwen&limit=1") == []
    for hub.limited in ("models$", "tight"):
        with pytest.raises(ModelError, match="Wait 240 seconds, or log in"):
            edgespec.search_models("qwen")


def test_the_preset_whose_family_has_a_vision_tower_is_listed_as_seeing():
    seeing = [preset.model for preset in edgespec.presets() if "sees" in preset.abilities]
    assert seeing == ["mlx-community/Qwen3.8-27B-4bit"]
