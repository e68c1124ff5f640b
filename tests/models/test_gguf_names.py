"""Naming, listing, pulling and removing GGUF models."""

import json
import shutil
import sys

import pytest

import edgespec
from edgespec import ModelError
from edgespec.models.loading import gguf_summary
from edgespec.models.loading.gguf.folder import gguf_file
from edgespec.models.loading.gguf.header import read_header
from edgespec.models.loading.hub import fetch
from edgespec.models.loading.remote import listing
from tests.gguf_files import llama_tensors, write_gguf, write_llama
from tests.hub import put_in_ollama

REPO = "owner/Owl-GGUF"
LIBRARY = "registry.ollama.ai/library"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A repository as converters lay it out."""
    folder = tmp_path_factory.mktemp("repository")
    (folder / "BF16").mkdir()
    write_llama(folder / "Owl-Q4_K_M.gguf", llama_tensors(["Q4_0"]), {"general.file_type": 15})
    write_llama(folder / "owl.q8_0.gguf", metadata={"tokenizer.chat_template": "{{ tools }}<think>"})
    write_llama(folder / "Owl-UD-Q4_K_XL.gguf", llama_tensors(["Q4_1"]))
    write_llama(folder / "BF16/Owl-BF16.gguf", llama_tensors(["BF16"]), tensors_per_part=12)
    for side in ("mmproj-F16.gguf", "imatrix.gguf", "mtp-Owl-Q8_0.gguf"):
        write_gguf(folder / side, "clip")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


@pytest.fixture
def owl(files):
    return files / "Owl-Q4_K_M.gguf"


def listed(**options):
    return [model.name for model in edgespec.local_models(**options)]


def all_under(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


def test_every_spelling_of_a_path_is_one_name_that_holds_elsewhere(hub, files, owl, monkeypatch):
    monkeypatch.chdir(hub.home)
    folder = shutil.copytree(files / "BF16", hub.home / "one")
    first, second = sorted(folder.iterdir())
    shutil.copy(files / "mmproj-F16.gguf", folder)
    (hub.home / "link").symlink_to(second)
    for part in (first, second):  # as in a store that keeps each file in a folder of its own
        (apart := hub.home / "store" / part.stem).mkdir(parents=True)
        (hub.home / part.name).symlink_to(shutil.copy(part, apart))
    bare, loud = shutil.copy(owl, hub.home / "bare"), shutil.copy(owl, hub.home / "A:B.GGUF")
    spellings = {"one": first, f"~/one/{second.name}": first, "link": first, "bare": bare, "A:B.GGUF": loud}
    for spelling, file in ({second.name: hub.home / first.name} | spellings).items():
        edgespec.set_default_model(spelling)
        assert edgespec.default_model() == str(file) == str(gguf_file(fetch(spelling)))
    loud.unlink()
    assert (edgespec.default_model(), hub.requests) == (edgespec.recommended_preset().model, [])


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("{}", "several models. Name one: Owl-Q4_K_M.gguf, Owl-UD-Q4_K_XL.gguf, owl.q8_0.gguf."),
        ("{}/config.json", "is no GGUF file"),
        ("here/gone.gguf", "There is no file"),
        ("owl:3b", "ollama pull owl:3b"),
        ("owl:latest", "ollama pull owl:latest"),
        ("me/owl:latest", "ollama pull me/owl:latest"),
    ],
)
def test_a_name_that_means_no_one_gguf_is_refused_without_a_request(hub, files, name, advice):
    with pytest.raises(ModelError) as refusal:
        fetch(name.format(files))
    assert advice in str(refusal.value) and hub.requests == []


@pytest.mark.parametrize(
    ("names", "tag", "chosen"),
    [
        ("a-Q4_K_M a-Q4_K a-Q4_K_S", "q4_k", "a-Q4_K"),
        ("a-BF16 a-f16 mmproj-F16", "F16", "a-f16"),
        ("a-UD-Q4_K_XL a-Q4_K_M", "Q4_K_XL", "a-UD-Q4_K_XL"),
        ("a-UD-IQ2_M a-IQ2_M", "IQ2_M", "a-IQ2_M"),
        ("a-UD-Q4_K_XL a-Q8_0", "", "a-UD-Q4_K_XL"),
        ("a-7b-Q4_0 a-13b-Q4_0", "a-7b-q4_0.gguf", "a-7b-Q4_0"),
        ("a-Q8_0-00001-of-00002 a-Q8_0-00002-of-00002 a-Q8_0", "Q8_0", "a-Q8_0"),
        ("a-Q2_K a-Q8_0 a-Q4_0 a-F16", "", "a-Q4_0"),
        ("model mmproj-model", "", "model"),
        ("a-MTP-IQ3_S-imatrix a.imatrix", "", "a-MTP-IQ3_S-imatrix"),
        ("a-Q4_K_M a-Q8_0", "Q4_K", "has no Q4_K. It has Q4_K_M, Q8_0."),
        ("a-7b-Q4_0 a-13b-Q4_0", "Q4_0", "has a-13b-Q4_0, a-7b-Q4_0. Name one"),
        ("a-Q8_0-00001-of-00002", "Q8_0", "lacks some parts"),
        ("mmproj-F16", "F16", "has no GGUF model"),
    ],
)
def test_a_tag_chooses_one_model_of_a_repository(hub, names, tag, chosen):
    hub.publish(REPO, **{f"{name}.gguf": b"GGUF" for name in names.split()})
    if " " in chosen:
        with pytest.raises(ModelError, match=chosen):
            listing(f"{REPO}:{tag}", pickled=False)
    else:
        assert list(listing(f"{REPO}:{tag}", pickled=False).weights) == [f"{chosen}.gguf"]


def test_only_the_chosen_files_are_downloaded_and_only_once(hub, files):
    hub.publish(REPO, files)
    steps = []
    session = edgespec.load(REPO, draft=f"hf.co/{REPO}:bf16", progress=steps.append)
    assert (session.model, session.drafters) == (f"{REPO}:Q4_K_M", ("model",))
    assert hub.fetched() == ["Owl-Q4_K_M.gguf", "Owl-BF16-00001-of-00002.gguf", "Owl-BF16-00002-of-00002.gguf"]
    assert {step.model for step in steps if step.stage == "download"} == set(listed(partial=True))
    hub.requests.clear()
    folders = {fetch(name) for name in (REPO, f"{REPO}:latest", "owl-gguf", f"huggingface.co/{REPO.upper()}:q4_k_m")}
    assert (len(folders), hub.requests) == (1, [])


def test_a_repository_with_both_forms_means_its_safetensors_and_each_is_removed_alone(hub, tiny, owl):
    hub.publish("owner/both", tiny(), **{owl.name: owl.read_bytes()})
    assert edgespec.pull_model("owner/both:q4_k_m") == "owner/both:Q4_K_M"
    assert (fetch("both") / "model.safetensors").is_file()
    sizes = {model.name: model.size_bytes for model in edgespec.local_models()}
    assert sizes["owner/both"] == sum(file.stat().st_size for file in tiny().iterdir())
    edgespec.remove_model("owner/both")
    assert listed(partial=True) == ["owner/both:Q4_K_M"]
    assert [blob.stat().st_size for blob in hub.cache.glob("models--*/blobs/*")] == [sizes["owner/both:Q4_K_M"]]


def test_a_gguf_that_another_program_cached_does_not_take_the_place_of_its_safetensors(hub, tiny, owl):
    for name, folders in (("owner/both", [tiny()]), ("owner/only", [])):
        hub.publish(name, *folders, **{owl.name: b"GGUF", "Owl-Q4_0.gguf": owl.read_bytes()})
        hub.place(name, ["Owl-Q4_0.gguf"])
    assert (fetch("owner/both") / "model.safetensors").is_file()
    assert edgespec.load("owner/only", draft=None).model == "owner/only:Q4_0" and owl.name not in hub.fetched()
    hub.requests.clear()
    assert gguf_file(fetch("owner/only")) and hub.requests == []


def test_a_tag_does_not_mean_its_namesake_on_disk(hub, files, owl):
    hub.publish(REPO, **{"a-UD-IQ2_M.gguf": (files / "owl.q8_0.gguf").read_bytes(), "a-IQ2_M.gguf": owl.read_bytes()})
    hub.place(REPO, ["a-UD-IQ2_M.gguf"])
    with pytest.raises(ModelError, match="not on disk"):
        edgespec.remove_model(f"{REPO}:IQ2_M")
    assert gguf_file(fetch(f"{REPO}:IQ2_M")).name == "a-IQ2_M.gguf"


def test_removing_a_quantization_frees_only_its_own_files(hub, files, owl, home):
    hub.publish(REPO, **{owl.name: owl.read_bytes()})
    hub.place(REPO)
    hub.publish(REPO, files, **{"Owl-Q4_0.gguf": owl.read_bytes()})  # which shares a blob
    hub.place(REPO, [owl.name, "Owl-Q4_0.gguf", "owl.q8_0.gguf", "BF16/Owl-BF16-00002-of-00002.gguf"])
    assert set(listed(partial=True)) - set(listed()) == {f"{REPO}:BF16"}
    edgespec.load(f"{REPO}:Q8_0", draft=None).close()
    edgespec.set_default_model(f"{REPO}:q8_0")
    with pytest.raises(ModelError, match="Name one"):
        edgespec.remove_model(REPO)
    assert list(home.glob("cache/gguf/*")) and list(home.glob("cache/weights/*"))
    for tag in ("q4_k_m", "Q8_0", "BF16"):
        edgespec.remove_model(f"{REPO}:{tag}")
    assert (listed(partial=True), len(list(hub.cache.glob("*/blobs/*")))) == ([f"{REPO}:Q4_0"], 1)
    assert not [*home.glob("cache/gguf/*"), *home.glob("cache/weights/*")]
    assert edgespec.default_model() == edgespec.recommended_preset().model
    edgespec.remove_model(REPO)
    assert (list(hub.cache.glob("models--*")), hub.requests) == ([], [])


def test_the_hub_offers_and_gives_no_gguf_of_an_unknown_architecture(hub, files, owl):
    for name, architecture in ((REPO, "llama"), ("owner/Owl-Odd", "odd")):
        hub.publish(name, files)
        hub.libraries[name], hub.headers[name] = "gguf", {"architecture": architecture, "chat_template": "<think>"}
    (found,) = edgespec.search_models("owl")
    assert (found.name, found.size_bytes, found.abilities) == (f"{REPO}:Q4_K_M", owl.stat().st_size, ("thinks",))
    with pytest.raises(ModelError, match="architecture 'odd'"):
        edgespec.pull_model("owner/Owl-Odd")
    assert hub.fetched() == []


def test_lm_studios_quantizations_are_listed_from_their_headers_and_only_read(hub, files, owl, home):
    folder = shutil.copytree(files, hub.home / ".lmstudio/models" / REPO)
    (folder / "Owl-Q2_K.gguf").write_bytes(owl.read_bytes()[:9000])
    write_gguf(folder / "Owl-Q3_K.gguf", "odd")
    hub.publish(REPO, files)
    unfinished = hub.place(REPO, [owl.name, part := "BF16/Owl-BF16-00001-of-00002.gguf"]) / part
    edgespec.remove_model(str(unfinished))  # whose name means LM Studio's copy
    before = all_under(hub.home)
    models = edgespec.local_models(partial=True)
    assert {model.name: (model.source, model.quantization, model.abilities) for model in models} == {
        f"{REPO}:Q4_K_M": ("Hugging Face", "Q4_K_M", ()),
        str(folder / owl.name): ("LM Studio", "Q4_K_M", ()),
        f"{REPO}:BF16": ("LM Studio", "BF16", ()),
        f"{REPO}:UD-Q4_K_XL": ("LM Studio", "Q4_1", ()),
        f"{REPO}:Q8_0": ("LM Studio", "Q8_0", ("thinks", "calls tools")),
    }
    assert not (home / "cache/gguf").exists()
    assert all(gguf_file(fetch(model.name)) == model.file for model in models)
    assert edgespec.pull_model("Owl-GGUF:Q8_0") == f"{REPO}:Q8_0"
    for name in (f"{REPO}:Q8_0", str(folder / owl.name)):
        with pytest.raises(ModelError, match="belongs to LM Studio"):
            edgespec.remove_model(name)
    assert (all_under(hub.home), hub.requests) == (before, [])


def test_ollamas_models_go_by_its_names_in_each_of_its_folders(hub, owl, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", "~/chosen")
    put_in_ollama(hub.home / "chosen", f"{LIBRARY}/owl3.2/latest", model=owl)
    put_in_ollama(hub.home / ".ollama/models", "registry.ollama.ai/me/Owl/3b", model=owl)
    put_in_ollama(hub.home.parent / "service", f"hf.co/{REPO}/Q4_K_M", model=owl)
    names = ["owl3.2:latest", "me/Owl:3b", f"hf.co/{REPO}:Q4_K_M"]
    assert listed() == names
    for name, spelling in zip(names, [f"{LIBRARY}/owl3.2", "ME/owl:3B", names[2].lower()], strict=True):
        edgespec.set_default_model(spelling)
        assert edgespec.default_model() == name and gguf_file(fetch(spelling)).name.startswith("sha256-")
        with pytest.raises(ModelError, match=f"ollama rm {name}"):
            edgespec.remove_model(spelling)
    shutil.rmtree(hub.home.parent / "service")
    assert (edgespec.default_model(), hub.requests) == (edgespec.recommended_preset().model, [])


def test_a_hub_id_is_not_taken_for_ollamas_model_of_that_name(hub, tiny, owl):
    manifest = put_in_ollama(hub.home / ".ollama/models", "registry.ollama.ai/me/owl/latest", model=owl)
    hub.publish("me/Owl", tiny())
    assert (fetch("me/Owl") / "model.safetensors").is_file() and fetch("me/Owl:latest") == fetch("me/Owl")
    assert gguf_file(fetch("me/owl:latest"))
    edgespec.remove_model("me/Owl")
    edgespec.set_default_model("me/owl:latest")
    manifest.unlink()
    assert edgespec.default_model() == edgespec.recommended_preset().model


def test_a_header_is_read_again_only_if_its_file_has_changed(hub, files, owl, home, monkeypatch):
    (folder := hub.home / ".lmstudio/models" / REPO).mkdir(parents=True)
    shutil.copy(owl, folder)
    write_gguf(folder / "Owl-Q3_K.gguf", "odd")
    first, read = edgespec.local_models(), []
    monkeypatch.setattr(gguf_summary, "read_header", lambda file, **_: read.append(file.name) or read_header(file))
    assert (edgespec.local_models(), read) == (first, [])
    shutil.copy(files / "owl.q8_0.gguf", folder / "Owl-Q3_K.gguf")
    assert (listed(), read) == ([f"{REPO}:Q3_K", f"{REPO}:Q4_K_M"], ["Owl-Q3_K.gguf"])
    (home / "cache/gguf-summaries.json").write_text(json.dumps({str(folder / owl.name): [1]}))
    assert edgespec.local_models()[1:] == first


def test_what_ollama_holds_and_edgespec_cannot_run_is_not_listed_and_says_why(hub, files, owl, tmp_path):
    def put(tag, **layers):
        return put_in_ollama(hub.home / ".ollama/models", f"{LIBRARY}/owl/{tag}", **layers)

    put("unfinished", model=files / "owl.q8_0.gguf")
    (blob,) = (hub.home / ".ollama/models/blobs").iterdir()
    blob.rename(f"{blob}-partial")
    put("sound", model=owl)
    put("tuned", model=owl, adapter="")
    put("cloud", config={"remote_host": "elsewhere"})
    put("tensors", tensor="")
    put("params", model=owl, params=[1])
    put("\udcff" if sys.platform == "linux" else ".DS_Store", model=owl)
    put("cut").write_text("{")
    outside = {"mediaType": "application/vnd.ollama.image.model", "digest": "../" * 20 + str(owl)}
    put("outside").write_text(json.dumps({"layers": [outside]}))
    untemplated = write_llama(tmp_path / "a.gguf", metadata={"tokenizer.chat_template": " "})
    untemplated.write_bytes(untemplated.read_bytes().replace(b"chat_template", b"chat_templatx"))
    put("inst", model=untemplated, template="[INST] {{ .Prompt }} [/INST]")
    put("rendered", model=untemplated, template="<|im_start|>assistant\n<|im_end|>", config={"renderer": "odd"})
    put("gemma", model=untemplated, template="{{ .Prompt }}", config={"renderer": "gemma4"})
    able = {model.name: model.abilities for model in edgespec.local_models(partial=True)}
    assert able == {"owl:gemma": ("thinks", "calls tools"), "owl:sound": ()}
    causes = {"unfinished": "weights are missing", "tuned": "adapter", "cloud": "cloud", "tensors": "one GGUF"}
    causes |= {"params": "its params", "cut": "its manifest", "outside": "its manifest", "inst": "no chat template"}
    for tag, cause in (causes | {"rendered": "no chat template"}).items():
        with pytest.raises(ModelError, match=cause):
            edgespec.load(f"owl:{tag}")


def test_a_modelfile_is_used_or_said_not_to_be(hub, owl, tmp_path, notices):
    untemplated = tmp_path / "a.gguf"
    untemplated.write_bytes(owl.read_bytes().replace(b"chat_template", b"chat_templatx"))
    layers = {"template": "<start_of_turn>model\n{{ .Content }}<end_of_turn>", "system": "Hoot {{ 1 }}."}
    layers |= {"params": {"temperature": 0.25, "stop": ["Who"], "mirostat": 1}, "projector": ""}
    put_in_ollama(hub.home / ".ollama/models", f"{LIBRARY}/owl/latest", model=untemplated, **layers)
    session = edgespec.load("owl", draft=None)
    assert (session.recommended_settings.temperature, session.recommended_settings.stop) == (0.25, ("Who",))
    (said,) = notices()
    assert all(word in said for word in ("owl:latest", "Gemma", "mirostat", "does not see"))
    for system, shown in ((None, "Hoot {{ 1 }}."), ("Sing.", "Sing.")):
        prompt = f"<start_of_turn>user\n{shown}\n\nHi<end_of_turn>\n<start_of_turn>model\n"
        expected = len(prompt), session.sequence(session.encode(prompt), max_tokens=4).run().tokens
        in_chat = session.chat(system=system).send("Hi", max_tokens=4)
        for reply in (in_chat, *session.generate(["Hi"], system=system, max_tokens=4)):
            assert (reply.stats.prompt_tokens, reply.tokens) == expected
