"""A frame arrives as it was sent, and one that is not to be believed is refused before its arrays are received."""

import json

import mlx.core as mx
import numpy as np
import pytest

from edgespec.models.split.frames import Frame, Kind, decode, encode

MAGIC = int.from_bytes(b"edgespec", "little")


def decoded(*pieces):
    """It fails the test to ask for more bytes than these."""
    data = bytearray(b"".join(pieces))

    def receive(shape, dtype):
        count = int(np.prod(shape)) * dtype.size
        assert count <= len(data)
        taken, data[:] = bytes(data[:count]), data[count:]
        return mx.array(np.frombuffer(taken, np.uint8)).view(dtype).reshape(shape)

    return decode(receive)


def header(length, magic=MAGIC, kind=0):
    return np.array([magic, kind, length, 0], np.int64).tobytes()


def test_a_frame_arrives_bit_for_bit():
    arrays = {"rows": mx.random.normal((3, 5), key=mx.random.key(0)).astype(mx.bfloat16), "ids": mx.arange(4)}
    sent = encode(Frame({"action": "run"}, arrays, Kind.END))
    frame = decoded(*(bytes(array.view(mx.uint8)) for array in sent))
    assert (frame.info, frame.kind, list(frame.arrays)) == ({"action": "run"}, Kind.END, ["rows", "ids"])
    assert frame.arrays["rows"].dtype == mx.bfloat16
    assert all(mx.array_equal(frame.arrays[name], array) for name, array in arrays.items())


@pytest.mark.parametrize("bad", [header(0, magic=1), header(0, kind=7), header(-1), header(2**40)])
def test_a_bad_header_is_refused(bad):
    with pytest.raises(ValueError, match="header"):
        decoded(bad)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"\xff\xfe\xfd", "malformed"),
        pytest.param(b"[" * 100_000, "malformed", id="nested"),
        ([[], []], "malformed"),
        ([{}, 3], "malformed"),
        ([{}, [["a", "object", [1]]]], "malformed"),
        ([{}, [[1, "mlx.core.float32", [1]]]], "malformed"),
        ([{}, [["a", "mlx.core.float32", [1]]] * 2], "malformed"),
        ([{}, [["a", "mlx.core.float32", [-1]]]], "shape"),
        ([{}, [["a", "mlx.core.float32", [1.5]]]], "shape"),
        ([{}, [["a", "mlx.core.float32", [1] * 9]]], "shape"),
        ([{}, [["a", "mlx.core.float32", [2**31]]]], "shape"),
        ([{}, [["a", "mlx.core.float32", [2**30, 2**30]]]], "larger than this machine's memory"),
    ],
)
def test_a_bad_list_of_arrays_is_refused(text, cause):
    text = text if isinstance(text, bytes) else json.dumps(text).encode()
    with pytest.raises(ValueError, match=cause):
        decoded(header(len(text)), text)
