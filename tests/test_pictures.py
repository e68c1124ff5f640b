import base64
import io
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from edgespec import InputError
from edgespec.pictures import Picture, read_pictures
from tests.seeing import drawing, saved

HEIC = Path(__file__).parent / "drawing.heic"  # drawing(size=(120, 72)), stored on its side as a phone does


def distance(picture, image):
    return abs(np.array(picture.pixels(), float) - np.array(image.convert("RGB"), float)).mean()


@pytest.mark.parametrize(
    ("format", "mode", "media_type"),
    [
        ("JPEG", "RGB", "image/jpeg"),
        ("JPEG", "CMYK", "image/jpeg"),
        ("JPEG", "L", "image/jpeg"),
        ("PNG", "P", "image/png"),
        ("PNG", "1", "image/png"),
        ("WEBP", "RGB", "image/webp"),
        ("GIF", "P", "image/gif"),
    ],
)
def test_each_format_gives_its_colours(format, mode, media_type):
    image = drawing(size=(160, 128)).convert(mode)
    picture = Picture.read(saved(image, format))
    assert (picture.media_type, picture.size, picture.pixels().mode) == (media_type, (160, 128), "RGB")
    assert distance(picture, image) < 6


def test_a_heic_file_is_read_the_right_way_up():
    picture = Picture.read(HEIC)
    assert (picture.media_type, picture.size) == ("image/heic", (120, 72))
    assert distance(picture, drawing(size=(120, 72))) < 8


def test_a_heic_file_with_a_whole_thumbnail_and_a_damaged_picture_is_refused():
    file = io.BytesIO()
    pillow_heif.from_pillow(Image.effect_noise((256, 256), 60).convert("RGB")).save(file, thumbnails=[64])
    data = file.getvalue()
    assert Picture.read(data).size == (256, 256)
    start = data.index(b"mdat") + 4  # the picture's bytes come first, and the thumbnail's after them
    with pytest.raises(InputError, match="is damaged"):
        Picture.read(data[:start] + b"\xff" * 64 + data[start + 64 :])


def test_only_heic_needs_its_library_and_pillow_is_left_as_it_was(monkeypatch):
    Picture.read(HEIC)
    assert ".heic" not in Image.registered_extensions()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert Picture.read(saved(drawing())).media_type == "image/png"
    with pytest.raises(InputError, match="is a HEIC file, which needs the package pillow-heif"):
        Picture.read(HEIC)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "MPO"])
def test_a_rotation_tag_turns_the_picture_and_its_thumbnail(format):
    upright, exif = drawing(size=(160, 96)), Image.Exif()
    exif[0x0112] = 6
    frames = {"save_all": True, "append_images": [upright]} if format == "MPO" else {}
    picture = Picture.read(saved(upright.rotate(90, expand=True), format, exif=exif, **frames))
    assert picture.size == (160, 96)
    assert distance(picture, upright) < 8
    assert Picture.read(picture.thumbnail(40)).size == (40, 24)


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF"), ("RGBA", "WEBP")])
def test_black_writing_on_a_clear_ground_is_shown_on_white(mode, format):
    image = Image.new("RGBA", (8, 8), (0, 0, 0, 0))
    image.paste((0, 0, 0, 255), (0, 0, 4, 8))
    pixels = Picture.read(saved(image.convert(mode), format)).pixels()
    assert (pixels.getpixel((0, 0)), pixels.getpixel((7, 7))) == ((0, 0, 0), (255, 255, 255))


def test_sixteen_bit_grey_is_scaled_and_not_clipped():
    image = Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16))
    for source in (image, saved(image)):
        assert np.array(Picture.read(source).pixels())[0, :, 0].tolist() == [0, 128, 255]


def test_an_animation_gives_its_first_frame():
    frames = [Image.new("RGB", (4, 4), colour) for colour in ("red", "blue")]
    picture = Picture.read(saved(frames[0], "GIF", save_all=True, append_images=frames[1:]))
    assert picture.pixels().getpixel((0, 0)) == (255, 0, 0)


def test_a_path_its_bytes_and_its_data_url_are_one_picture(tmp_path):
    (tmp_path / "a.png").write_bytes(data := saved(drawing()))
    picture = Picture.read(data)
    assert read_pictures([tmp_path / "a.png", str(tmp_path / "a.png"), picture]) == (picture,) * 3
    assert read_pictures(data) == read_pictures(tmp_path / "a.png") == (Picture.from_data_url(picture.data_url),)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "HEIC"])
def test_a_file_that_is_cut_off_is_refused_by_name(format, tmp_path):
    data = HEIC.read_bytes() if format == "HEIC" else saved(Image.effect_noise((99, 99), 60), format)
    (tmp_path / "cut").write_bytes(data[: len(data) * 3 // 4])
    with pytest.raises(InputError, match="cut is damaged"):
        Picture.read(tmp_path / "cut")


@pytest.mark.parametrize("side", [10_001, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = saved(drawing())
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(InputError, match="limit of 100 megapixels"):
        Picture.read(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "not a JPEG"),
        (saved(drawing(), "TIFF"), "not a JPEG"),
        ("no such.png", "No such file"),
        (".", "directory"),
        (7, "not int"),
        ([b""] * 33, "limit of 32"),
    ],
    ids=range(6),
)
def test_what_is_no_picture_is_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        read_pictures(source)


def test_a_url_is_never_opened(tmp_path):
    (tmp_path / "a.png").write_bytes(saved(drawing()))
    for url in (str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri(), None):
        with pytest.raises(InputError, match="fetches nothing"):
            Picture.from_data_url(url)
    with pytest.raises(InputError, match="base64"):
        Picture.from_data_url("data:image/png;base64,é" + base64.b64encode(b"x").decode())


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_obeyed_even_beside_a_tag_of_the_wrong_type(orientation):
    tags = [struct.pack("<HHIH2x", 0x0112, 3, 1, orientation), struct.pack("<HHI4s", 0x011A, 2, 3, b"72")]
    sound, odd = (
        saved(
            drawing(size=(48, 32)),
            "PNG",
            exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, n) + b"".join(tags[:n]) + bytes(4),
        )
        for n in (1, 2)
    )
    upright, picture = ImageOps.exif_transpose(Image.open(io.BytesIO(sound))), Picture.read(odd)
    assert picture.size == upright.size and distance(picture, upright) == 0
    assert distance(Picture.read(picture.pixels()), upright) == 0  # and not twice


def test_exif_that_cannot_be_read_is_overlooked():
    picture = Picture.read(saved(drawing(), "PNG", exif=b"garbage!!"))
    assert picture.size == drawing().size and distance(picture, drawing()) == 0
