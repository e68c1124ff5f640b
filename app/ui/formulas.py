"""Images of formulas, which a thread draws from what `typesetter.py` gives it."""

import json
import math
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QImage, QPainter
from PySide6.QtSvg import QSvgRenderer

_SCALE = 1.15  # the mathematics font looks smaller than the text's
_LARGEST = 4000  # pixels
_LEAST_HALF = 0.6  # of the text size, so that short formulas alone on their lines stand level


@dataclass(frozen=True)
class Formula:
    tex: str
    displayed: bool
    size: int  # of the text around it, in pixels
    x_height: int
    colour: str
    pixel_ratio: float


class _Typesetter:
    """Its process starts with the first formula, and again if it has died."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def svg_of(self, formula: Formula) -> str | None:
        if not self._process or self._process.poll() is not None:
            # With -P, the modules beside the program shadow no others. In its own session, it gets no Ctrl-C.
            command = [sys.executable, "-P", str(Path(__file__).parents[1] / "typesetter.py")]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
            )
        assert self._process.stdin and self._process.stdout
        request = formula.tex, formula.size * _SCALE, formula.colour, formula.displayed
        try:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())
        except (BrokenPipeError, json.JSONDecodeError):
            self.stop()
            return None

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()


_thread, _typesetter = ThreadPoolExecutor(1), _Typesetter()


@lru_cache(maxsize=512)
def typeset(formula: Formula) -> Future[QImage | None]:
    """None if it cannot be typeset faithfully. The image is padded to stand on the baseline when aligned by middle."""
    return _thread.submit(_image, formula)


def stop_typesetting() -> None:
    """Python would finish every formula that is waiting before it let the process end."""
    _thread.shutdown(wait=False, cancel_futures=True)
    _typesetter.stop()


def _image(formula: Formula) -> QImage | None:
    if not (svg := _typesetter.svg_of(formula)):
        return None
    renderer = QSvgRenderer(svg.encode())
    box = renderer.viewBoxF()  # its y is 0 on the baseline
    if not 0 < max(box.width(), box.height()) <= _LARGEST:
        return None
    middle = formula.x_height / 4  # how far above the baseline Qt puts an image's middle
    half = math.ceil(max(-box.top() - middle, box.bottom() + middle, formula.size * _LEAST_HALF))
    width, ratio = math.ceil(box.width()), formula.pixel_ratio
    image = QImage(round(width * ratio), round(2 * half * ratio), QImage.Format.Format_ARGB32_Premultiplied)
    image.setDevicePixelRatio(ratio)
    image.fill(Qt.GlobalColor.transparent)
    with QPainter(image) as painter:
        renderer.render(painter, QRectF(0, half + middle + box.top(), box.width(), box.height()))
    return image
