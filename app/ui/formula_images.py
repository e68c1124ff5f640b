"""The formulas in a text document, each of which is its source until it has been typeset."""

from concurrent.futures import Future
from dataclasses import dataclass

from PySide6.QtCore import QObject, Qt, QTimer, QUrl, Signal
from PySide6.QtGui import (
    QFontMetrics,
    QImage,
    QTextCharFormat,
    QTextCursor,
    QTextDocument,
    QTextImageFormat,
    QTextLength,
)

from ..markdown import Span
from .formulas import Formula, typeset
from .plain_text import SOURCE

_POLL = 60  # milliseconds
_WIDEST = 92  # percent of the document's width


@dataclass
class _Waiting:
    line: int
    start: int
    length: int
    image: Future[QImage | None]
    look: QTextCharFormat


class FormulaImages(QObject):
    placed = Signal(object)  # by how many characters each line that has changed is shorter, as {line: count}

    def __init__(self, document: QTextDocument) -> None:
        super().__init__(document)
        self._document = document
        self._waiting: list[_Waiting] = []
        self._images: dict[str, QImage] = {}  # at full size, by their names in the document
        self._room = 0
        self._poll = QTimer(self, singleShot=True, interval=_POLL)
        self._poll.timeout.connect(self._place)

    def write(
        self, span: Span, look: QTextCharFormat, cursor: QTextCursor, *, line: int, displayed: bool, pixel_ratio: float
    ) -> None:
        size, x_height, colour = look.font().pixelSize(), QFontMetrics(look.font()).xHeight(), look.foreground().color()
        image = typeset(Formula(span.tex, displayed, size, x_height, colour.name(), pixel_ratio))
        if image.done() and (drawn := image.result()):
            self._insert(drawn, span.text, look, cursor)
            return
        start = cursor.position()
        cursor.insertText(span.text, look)
        self._waiting.append(_Waiting(line, start, cursor.position() - start, image, look))
        if not self._poll.isActive():
            self._poll.start()

    def forget_from(self, line: int) -> None:
        self._waiting = [formula for formula in self._waiting if formula.line < line]
        if line == 0:
            self._images.clear()

    def fit(self, width: int) -> None:
        """Shrink the images that are too wide for the document. Qt would do it by dropping pixels."""
        self._room = width * _WIDEST // 100
        for name in self._images:
            self._provide(name)

    def _place(self) -> None:
        """Swap sources for images in place, since writing all the lines after them again would take far longer."""
        waiting, self._waiting = self._waiting, []
        cursor, total = QTextCursor(self._document), 0
        shrunk: dict[int, int] = {}
        cursor.beginEditBlock()
        for formula in waiting:
            formula.start -= total
            if not formula.image.done():
                self._waiting.append(formula)
            elif image := formula.image.result():
                cursor.setPosition(formula.start)
                cursor.setPosition(formula.start + formula.length, QTextCursor.MoveMode.KeepAnchor)
                self._insert(image, cursor.selectedText(), formula.look, cursor)
                total += formula.length - 1
                shrunk[formula.line] = shrunk.get(formula.line, 0) + formula.length - 1
        cursor.endEditBlock()
        if shrunk:
            self.placed.emit(shrunk)
        if self._waiting:
            self._poll.start()

    def _insert(self, image: QImage, source: str, look: QTextCharFormat, cursor: QTextCursor) -> None:
        name, shape = f"formula:{image.cacheKey()}", QTextImageFormat()
        self._images[name] = image
        self._provide(name)
        shape.merge(look)
        shape.setName(name)
        shape.setWidth(image.deviceIndependentSize().width())
        shape.setMaximumWidth(QTextLength(QTextLength.Type.PercentageLength, _WIDEST))
        shape.setVerticalAlignment(QTextCharFormat.VerticalAlignment.AlignMiddle)
        shape.setProperty(SOURCE, source.replace("\N{LINE SEPARATOR}", "\n"))
        cursor.insertImage(shape)

    def _provide(self, name: str) -> None:
        image = self._images[name]
        pixels = round(self._room * image.devicePixelRatio())
        if 0 < pixels < image.width():
            image = image.scaledToWidth(pixels, Qt.TransformationMode.SmoothTransformation)
        self._document.addResource(QTextDocument.ResourceType.ImageResource, QUrl(name), image)
