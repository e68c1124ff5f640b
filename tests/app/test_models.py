"""The Models page, with a Hub on loopback."""

import shutil
import time

import pytest

import edgespec
from edgespec import Settings
from tests.encoders import make_embedder, make_reranker
from tests.gguf_files import write_llama
from tests.hub import put_in_ollama


@pytest.fixture
def user(hub, user):
    user.press("Ctrl+L")
    return user


def keep(hub, user, *names, folder):
    for name in names:
        hub.publish(name, folder)
        hub.place(name)
    user.press("Ctrl+L")
    user.find(f"Load {names[-1].split('/')[1]}")


def test_search_download_cancel_and_resume_beside_a_chat(hub, user, tiny):
    hub.publish("owner/Found", tiny(), model__safetensors=bytes(2**21), chat_template__jinja=b"{{ tools }}")
    user.load(str(tiny()))
    user.press("Ctrl+L")
    user.type("Search the Hub", "nothing", enter=True)
    user.until(lambda: user.sees("has such a name"))
    hub.limited = "."
    user.type("Search the Hub", "found", enter=True)
    user.until(lambda: user.sees("Wait 240 seconds"))
    hub.limited, hub.held = None, "safetensors"
    user.click("Search")
    user.find("Download 2 MB Found")
    assert user.sees("Calls tools") and user.sees("Fits in memory")
    user.click("Download 2 MB Found")
    user.until(lambda: user.sees("1 MB of 2 MB"))

    user.click("Back to the Chat")
    user.workspace.configure(None, Settings(max_tokens=3))
    user.send("Hello")
    assert len(user.saved().messages) == 2

    user.press("Ctrl+L")
    user.click("Cancel Found")
    user.find("Resume Found")
    assert not list(hub.cache.rglob("*.incomplete"))
    hub.release.set()
    user.click("Resume Found")
    user.find("Load Found")
    assert user.workspace.loader.loaded.choice.model == str(tiny())


def test_deleting_asks_first_and_is_not_offered_for_the_loaded_model_or_lm_studios(hub, user, tiny):
    shutil.copytree(tiny(), hub.home / ".lmstudio/models/owner/studied")
    keep(hub, user, "owner/one", "owner/two", folder=tiny())
    user.load("one")
    user.press("Ctrl+L")
    assert user.find("Load studied") and not user.all("Delete studied") and not user.all("Delete one")
    user.click("Delete two")
    user.click("Keep")
    user.click("Unload")
    user.click("Delete one")
    assert user.sees("Delete owner/one?")
    user.click("Delete")
    user.until(lambda: not user.all("Load one"))
    assert [model.name for model in edgespec.local_models()] == ["owner/two", "owner/studied"]
    assert user.workspace.loader.last_choice is None


def test_a_gguf_is_chosen_in_a_dialog_or_among_ollamas_which_cannot_be_deleted(hub, user, tmp_path):
    file = write_llama(tmp_path / "mine.gguf")
    put_in_ollama(hub.home / ".ollama/models", "registry.ollama.ai/library/owl/3b", model=file)
    user.press("Ctrl+L")
    assert user.find("Load owl:3b") and user.sees("In Ollama · GGUF, Q8_0") and not user.all("Delete owl:3b")
    user.will_pick(file)
    user.click("Choose GGUF File…")
    user.until_idle()
    assert user.workspace.loader.loaded.choice.model == str(file)


def test_embedders_and_rerankers_are_listed_but_not_offered_for_chat(hub, user, tiny, tmp_path):
    for name, make in (("owner/vectors", make_embedder), ("owner/scores", make_reranker)):
        hub.publish(name, make(tmp_path / name))
        hub.place(name)
    keep(hub, user, "owner/chatty", folder=tiny())
    assert user.sees("An embedding model") and user.sees("A reranking model")
    assert user.find("Delete vectors") and not user.all("Load vectors") and not user.all("Load scores")
    assert user.find("Drafter").findData("owner/vectors") == -1 < user.find("Drafter").findData("owner/chatty")


def test_an_embedder_is_found_and_downloaded_but_not_offered_for_chat(hub, user, tiny, tmp_path):
    hub.publish("owner/vectors", make_embedder(tmp_path / "vectors"))
    hub.tasks["owner/vectors"], hub.libraries["owner/vectors"] = "feature-extraction", "sentence-transformers"
    hub.sizes["owner/vectors"] = 2 * 10**6
    keep(hub, user, "owner/chatty", folder=tiny())
    user.type("Search the Hub", "vectors", enter=True)
    user.until(lambda: user.sees("An embedding model"))
    user.click("Download 2 MB vectors")
    user.find("Delete vectors")
    user.until(lambda: not user.workspace.loader.downloads.running and not user.all("Resume vectors"))
    assert not user.all("Load vectors")


def test_a_drafter_stays_with_the_model_that_it_was_chosen_for(hub, user, tiny):
    keep(hub, user, "owner/large", "owner/small", folder=tiny())
    user.load("owner/large", drafter="small")
    user.press("Ctrl+L")
    user.until(lambda: user.sees("Drafted by a smaller model"))
    user.click("Load small")
    user.until_idle()
    assert user.workspace.loader.loaded.choice.draft == "auto"
    user.press("Ctrl+L")
    drafters = user.find("Drafter")
    assert (drafters.currentText(), drafters.findData("owner/small")) == ("Automatic", -1)


@pytest.mark.parametrize(("then", "loaded"), [("cancel", [0]), ("another", [2]), ("a wrong one", [0]), ("quit", [])])
def test_the_old_model_comes_back_only_if_no_other_is_wanted(user, tiny, monkeypatch, then, loaded):
    models, loads = [str(tiny(seed=seed)) for seed in range(3)], []

    def load(name, *, progress, **options):
        loads.append(name)
        while name == models[1]:
            progress(edgespec.Progress(stage="load", model=name, done=1, total=2))
            time.sleep(0.01)
        return edgespec.load(name, progress=progress, **options)

    user.load(models[0])
    monkeypatch.setattr("edgespec.chat.pool.load", load)
    user.load(models[1], wait=False)
    user.until(lambda: loads)
    if then == "quit":
        assert user.workspace.close()
    else:
        user.click("Cancel") if then == "cancel" else user.load(models[2] if then == "another" else "./absent")
        user.until_idle()
        assert user.workspace.loader.loaded.session.model == models[loaded[0]]
    assert [models.index(name) for name in loads[1:] if name in models] == loaded
