import pickle
import zipfile
from pathlib import Path

import mlx.core as mx
import pytest
from hypothesis import given, settings, strategies as st

from edgespec import ModelError
from edgespec.drafters.trained.weights import read_tensors
from tests.oracle.harness import FIXTURES

FILES = FIXTURES / "files"


def rewritten(path, name, content):
    """The PyTorch file, with one member replaced."""
    with zipfile.ZipFile(FILES / "pytorch_model.bin") as source, zipfile.ZipFile(path, "w") as copy:
        for member in source.namelist():
            copy.writestr(member, content if member.endswith(name) else source.read(member))
    return path


def test_a_pytorch_file_gives_what_pytorch_stored():
    tensors = read_tensors([FILES / "pytorch_model.bin"])
    expected = mx.load(str(FILES / "pytorch-values.safetensors"))
    assert {name: (t.dtype, t.tolist()) for name, t in tensors.items()} == {
        name: (t.dtype, t.tolist()) for name, t in expected.items()
    }


def test_nvfp4_and_fp8_matrices_give_what_their_quantizer_reads_back():
    tensors = read_tensors([FILES / "quantized.safetensors"])
    expected = mx.load(str(FILES / "quantized-values.safetensors"))
    assert tensors.keys() == expected.keys()
    for name, values in expected.items():
        assert mx.allclose(tensors[name], values, rtol=2**-8), name


def test_a_matrix_of_bytes_without_scales_is_refused(tmp_path):
    mx.save_safetensors(str(tmp_path / "model.safetensors"), {"fc.weight": mx.zeros((2, 8), mx.uint8)})
    with pytest.raises(ModelError, match=r"fc\.weight is quantized in an unsupported way"):
        read_tensors([tmp_path / "model.safetensors"])


def test_code_in_a_pytorch_file_is_refused_by_name_and_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    path = rewritten(tmp_path / "pytorch_model.bin", "data.pkl", pickle.dumps({"weight": Touch()}))
    with pytest.raises(ModelError, match=r"asks to run pathlib.*never run"):
        read_tensors([path])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("member", "content"),
    [("data/0", b"1234"), ("data.pkl", b""), ("data.pkl", pickle.dumps({"epoch": 3}))],
    ids=["short data", "empty", "not tensors"],
)
def test_a_pytorch_file_that_is_not_whole_tensors_is_refused(member, content, tmp_path):
    with pytest.raises(ModelError, match="Cannot read"):
        read_tensors([rewritten(tmp_path / "pytorch_model.bin", member, content)])


@pytest.mark.parametrize("name", ["pytorch_model.bin", "pytorch-values.safetensors"])
@settings(max_examples=20)
@given(kept=st.floats(0, 0.999))
def test_a_file_cut_anywhere_is_refused(name, kept, tmp_path):
    content = (FILES / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(kept * len(content))])
    with pytest.raises(ModelError, match="Download it again"):
        read_tensors([tmp_path / name])
