"""A picture as its file holds it, and as pixels. Pillow is imported when the first one is looked at."""

import base64
import contextlib
import hashlib
import io
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Union

from edgespec import limits
from edgespec.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

Source = Union["Picture", str, os.PathLike[str], bytes, "Image"]
Sources = Source | Iterable[Source]

SEEING_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"  # small enough for any machine

_MEDIA_TYPES = {
    "JPEG": "image/jpeg",
    "PNG": "image/png",
    "WEBP": "image/webp",
    "GIF": "image/gif",
    "HEIF": "image/heic",
}
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_JPEG_SIDE = 65_500  # pixels: the most that libjpeg writes
_ORIENTATION = 0x0112  # the Exif tag
_SIDEWAYS = (5, 6, 7, 8)
# By the tag's value, what Pillow must do to set a picture upright.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_TOO_MANY_PIXELS = f"the limit of {limits.PICTURE_PIXELS // 10**6} megapixels. Make it smaller."


@dataclass(frozen=True)
class Picture:
    """The bytes of a picture's file. `Picture.read` makes one and checks it."""

    data: bytes = field(repr=False)

    @staticmethod
    def read(source: Source) -> "Picture":
        """From a path, the bytes of a file, or a Pillow image."""
        if isinstance(source, Picture):
            return source
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The picture"
        data = _bytes_of(source)
        if len(data) > limits.PICTURE_BYTES:
            raise InputError(f"{name} is over the limit of {limits.PICTURE_BYTES >> 20} MiB. Make it smaller.")
        with _opened(data, name) as image:
            if image.format != "HEIF":  # whose draft is a separate thumbnail, which can be whole in a damaged file
                image.draft(None, (1, 1))  # a JPEG shows its damage as well at an eighth of its size
            image.load()
        return Picture(data)

    @staticmethod
    def from_data_url(url: object) -> "Picture":
        """Any other URL is refused, so that a request cannot have a file or an address opened."""
        return Picture.read(data_in_url(url))

    @property
    def data_url(self) -> str:
        """The picture's bytes in base64, as OpenAI's API and Markdown embed them."""
        return f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the bytes."""
        return hashlib.sha256(self.data).hexdigest()

    @cached_property
    def media_type(self) -> str:
        """Such as "image/png", told from the bytes and not from any name."""
        with _opened(self.data) as image:
            return _MEDIA_TYPES.get(image.format or "", "image/jpeg")  # Pillow calls a JPEG with a depth map MPO

    @cached_property
    def size(self) -> tuple[int, int]:
        """Width and height, the right way up."""
        with _opened(self.data) as image:
            return (image.height, image.width) if _orientation(image) in _SIDEWAYS else image.size

    def pixels(self) -> "Image":
        """In 8-bit RGB, the right way up, on white. Of an animation, the first frame."""
        with _opened(self.data) as image:
            return _as_shown(image)

    def thumbnail(self, side: int) -> bytes:
        """A PNG that fits a square of this many pixels."""
        with _opened(self.data) as image:
            image.draft(None, (2 * side, 2 * side))
            shown = _as_shown(image)
        shown.thumbnail((side, side))
        return _png(shown)


def without_metadata(picture: Picture) -> Picture:
    """Its pixels in a new file. A file can hold a place or a name in more ways than Pillow shows, even past its end."""
    shown = picture.pixels()
    if picture.media_type in ("image/png", "image/gif") or max(shown.size) > _JPEG_SIDE:
        return Picture(_png(shown))
    file = io.BytesIO()
    shown.save(file, "JPEG", quality=95)
    return Picture(file.getvalue())


def data_in_url(url: object) -> bytes:
    """The bytes in a picture's data URL, which are yet to be checked."""
    head, comma, encoded = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (comma and head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise InputError("A picture's URL must begin with data:image/...;base64, as edgespec fetches nothing.")
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise InputError("A picture's data is not valid base64.") from None


def read_pictures(sources: Sources | None) -> tuple[Picture, ...]:
    if sources is None:
        return ()
    several = isinstance(sources, Iterable) and not isinstance(sources, str | bytes | bytearray)
    listed = list(sources) if several else [sources]  # type: ignore[arg-type]
    check_count(sum(not isinstance(source, Picture) for source in listed))  # before the work of reading them
    return tuple(map(Picture.read, listed))  # type: ignore[arg-type]


def check_count(count: int) -> None:
    if count > limits.PICTURES:
        raise InputError(f"There are {count:,} pictures, over the limit of {limits.PICTURES} in one request.")


def _bytes_of(source: object) -> bytes:
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if isinstance(source, str | os.PathLike):
        try:
            with Path(source).expanduser().open("rb") as file:
                return file.read(limits.PICTURE_BYTES + 1)
        except (OSError, ValueError, RuntimeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise InputError(f"The picture {os.fspath(source)[:200]} cannot be read: {cause}.") from None
    from PIL.Image import Image

    if not isinstance(source, Image):
        raise InputError(f"A picture must be a path, bytes or a Pillow image, not {type(source).__name__}.")
    _check_pixels(source, "The picture")
    try:
        return _png(_as_shown(source))
    except (OSError, ValueError) as error:
        raise InputError(f"The picture cannot be read ({error}).") from error


@contextlib.contextmanager
def _opened(data: bytes, name: str = "The picture") -> Iterator["Image"]:
    """Only the header has been read when the block begins."""
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"):  # of sizes that are within our limit, and of odd metadata
            image = _open(data)
        _check_pixels(image, name)
        yield image
    except InputError:
        raise
    except ModuleNotFoundError:
        raise InputError(f"{name} is a HEIC file, which needs the package pillow-heif. Install that.") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name} is over {_TOO_MANY_PIXELS}") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is damaged, or is not a JPEG, PNG, WebP, GIF or HEIC file.") from None
    except Exception as error:  # each decoder has errors of its own
        raise InputError(f"{name} is damaged ({' '.join(str(error).split())}). Save it again.") from error


def _open(data: bytes) -> "Image":
    """HEIC's plugin is called directly: registering it would change what Pillow opens for the whole process."""
    from PIL import Image

    if data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS:
        from pillow_heif import HeifImageFile

        return HeifImageFile(io.BytesIO(data))
    return Image.open(io.BytesIO(data), formats=[name for name in _MEDIA_TYPES if name != "HEIF"])


def _check_pixels(image: "Image", name: str) -> None:
    if image.width * image.height > limits.PICTURE_PIXELS:
        raise InputError(f"{name} has {image.width:,} × {image.height:,} pixels, over {_TOO_MANY_PIXELS}")


def _orientation(image: "Image") -> int:
    """1 is upright. That is assumed if its Exif is damaged, which viewers overlook too."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        return int(image.getexif().get(_ORIENTATION, 1))
    return 1


def _as_shown(image: "Image") -> "Image":
    """Pillow's `exif_transpose` also writes the other tags again, and fails if one is odd."""
    from PIL import Image

    image.load()  # so that damage to the pixels is not taken for damage to the Exif
    if turn := _TURNS.get(_orientation(image)):
        image = image.transpose(Image.Transpose[turn])
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip and not scale
        image = image.convert("I").point(lambda value: value / 256).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    shown = image.convert("RGB")
    shown.info.clear()  # or Pillow would turn it again, and write some of the metadata
    return shown


def _png(image: "Image") -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()
