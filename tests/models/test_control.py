import mlx.core as mx
import numpy as np
import pytest

import edgespec
from edgespec.models.control import listed_vectors
from edgespec.models.loading.progress import ignore
from edgespec.models.model import load_model
from edgespec.models.protocols import Rows
from tests.gguf_files import write_gguf

DIRECTIONS = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)
PROMPT = "one two one two"


def write_vector(path, directions=None, architecture="controlvector"):
    directions = {1: DIRECTIONS[1]} if directions is None else directions
    return write_gguf(path, architecture, tensors={f"direction.{layer}": row for layer, row in directions.items()})


def outputs(folder, vectors, tap):
    model = load_model(str(folder), control_vectors=listed_vectors(vectors), progress=ignore)
    return np.array(model.runner.run([Rows(mx.arange(5), model.runner.new_cache(), 0)], [tap]).features)


def answer(folder, vectors, draft="none", **settings):
    with edgespec.load(folder, draft=draft, control_vectors=vectors) as session:
        return next(session.generate([PROMPT], raw=True, max_tokens=16, min_tokens=16, **settings))


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_scaled_files_are_summed_into_the_outputs_of_the_layers_chosen(kind, tiny, either_backend, tmp_path):
    folder = tiny(kind, num_hidden_layers=4)
    first = write_vector(tmp_path / "a.gguf", {1: DIRECTIONS[0], 2: DIRECTIONS[1], 3: DIRECTIONS[2]})
    second = write_vector(tmp_path / "b.gguf", {2: DIRECTIONS[3]})
    added = outputs(folder, [(first, -0.5, (2, 2)), second], tap=3) - outputs(folder, [], tap=3)
    np.testing.assert_allclose(added, [DIRECTIONS[3] - 0.5 * DIRECTIONS[1]] * 5, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gemma3", "mamba2"])
def test_a_vector_steers_but_neither_a_scale_of_zero_nor_a_drafter_changes_a_token(kind, tiny, tmp_path):
    folder, vector = tiny(kind), write_vector(tmp_path / "a.gguf")
    plain, steered = answer(folder, None), answer(folder, vector)
    assert answer(folder, [(vector, 0)]).tokens == plain.tokens != steered.tokens
    drafted = answer(folder, vector, draft=folder, draft_tokens=3)  # which is not steered, and so is often wrong
    assert drafted.stats.accepted < drafted.stats.drafted
    assert drafted.tokens == steered.tokens


def test_a_saved_cache_serves_only_the_same_vectors(tiny, tmp_path, notices):
    vector = write_vector(tmp_path / "a.gguf")

    def cached(vectors):
        with edgespec.load(tiny(), draft="none", control_vectors=vectors) as session:
            return session.resume(tmp_path / "chat.edgespec").send("More", max_tokens=1).stats.cached_tokens

    with edgespec.load(tiny(), draft="none", control_vectors=[(vector, 2)]) as session:
        chat = session.chat(max_tokens=3)
        chat.send(PROMPT)
        chat.save(tmp_path / "chat.edgespec")
    assert cached([vector, vector]) > len(PROMPT)
    assert cached([vector]) == cached([]) == 0
    assert "other control vectors" in notices()[-1]


@pytest.mark.parametrize(
    ("directions", "cause"),
    [
        ({1: np.ones(48, np.float32)}, "is 48 wide, and the layers of .* are 64"),
        ({0: DIRECTIONS[0]}, "'direction.0'"),
        ({1: DIRECTIONS}, "not one row"),
        ({1: DIRECTIONS[0].astype(np.float16)}, "float32"),
        ({1: np.nan * DIRECTIONS[0]}, "finite"),
        ({1: 1e30 * DIRECTIONS[0]}, "too large"),
    ],
)
def test_directions_that_do_not_fit_are_refused(directions, cause, tiny, tmp_path):
    with pytest.raises(edgespec.ModelError, match=cause):
        edgespec.load(tiny(), control_vectors=[write_vector(tmp_path / "a.gguf", directions)])


def test_other_files_are_refused_before_any_model_is_looked_for(tmp_path):
    whole = write_vector(tmp_path / "a.gguf").read_bytes()
    for length in (0, 3, 30, 100, len(whole) - 40):
        (tmp_path / "cut.gguf").write_bytes(whole[:length])
        with pytest.raises(edgespec.ModelError, match="damaged"):
            edgespec.load("./no model", control_vectors=[tmp_path / "cut.gguf"])
    with pytest.raises(edgespec.ModelError, match="holds no control vector"):
        edgespec.load("./no model", control_vectors=[write_vector(tmp_path / "a.gguf", architecture="llama")])
    with pytest.raises(edgespec.ModelError, match="No such file"):
        edgespec.load("./no model", control_vectors=[tmp_path / "none.gguf"])


@pytest.mark.parametrize("vectors", [3, [3], [("a", "1")], [("a", float("nan"))], [("a", 1, (3, 2))], [("a", 1, 2)]])
def test_a_list_of_another_form_is_refused(vectors):
    with pytest.raises(edgespec.InputError, match=r"control.vector"):
        edgespec.load("./no model", control_vectors=vectors)


def test_directions_that_reach_no_layer_are_said(tiny, tmp_path, notices):
    vector = write_vector(tmp_path / "a.gguf", {1: DIRECTIONS[0], 7: DIRECTIONS[1]})
    edgespec.load(tiny(), draft="none", control_vectors=[vector, (vector, 1, (2, 5))]).close()
    assert ["left out" in notices()[0], "changes nothing" in notices()[1]] == [True, True]
