"""Moving the focus by keyboard, and showing where it is."""

from collections.abc import Iterator, Sequence
from itertools import chain

from PySide6.QtCore import QPoint, QRect, Qt, QTimer
from PySide6.QtGui import QGuiApplication, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QAbstractButton, QApplication, QLayout, QScrollArea, QTextEdit, QWidget

from .theme import theme

_RING_GAP, _TEXT_GAP = 3, 7  # pixels around a control, and around text, which has no margin of its own
_LARGEST_HOST = 16384  # pixels
_DIRECT = Qt.FindChildOption.FindDirectChildrenOnly


def controls(widget: QWidget, forward: bool = True) -> Iterator[QWidget]:
    """Where Tab stops in a widget, in the order of its layouts. Qt's own order is that in which they were made."""
    if widget.isVisible() and widget.isEnabled():
        if forward and _takes_tab(widget):
            yield widget
        for child in _children(widget, forward):
            yield from controls(child, forward)
        if not forward and _takes_tab(widget):
            yield widget


def tab(window: QWidget, forward: bool) -> bool:
    """Focus the next or previous control, and say whether there is one."""
    focused = window.focusWidget()
    beyond = _beyond(focused, forward) if focused else ()
    return focus_first(chain(beyond, controls(window, forward)), forward)


def focus_first(candidates: Iterator[QWidget], forward: bool = True) -> bool:
    """Focus the first of these and scroll to it, and say whether there is one."""
    if control := next(candidates, None):
        control.setFocus(Qt.FocusReason.TabFocusReason if forward else Qt.FocusReason.BacktabFocusReason)
        scroll_to(control, control.rect())
    return control is not None


def focus_next_pane(panes: Sequence[QWidget], forward: bool) -> None:
    """A pane that lies within another comes after it in `panes`."""
    focused = panes[0].window().focusWidget()
    holding = [place for place, pane in enumerate(panes) if focused and pane.isAncestorOf(focused)]
    start, step = max(holding, default=0), 1 if forward else -1
    others = (panes[(start + count * step) % len(panes)] for count in range(1, len(panes) + 1))
    focus_first(control for pane in others for control in controls(pane.focusProxy() or pane))


def scroll_to(widget: QWidget, part: QRect) -> None:
    """Bring a part of a widget into view, or the top of the part if it is too tall."""
    if (area := _scroll_area(widget)) and (contents := area.widget()):
        for y in (part.bottom(), part.top()):
            area.ensureVisible(0, widget.mapTo(contents, QPoint(0, y)).y(), 0, 24)


def keep_focus(page: QWidget) -> None:
    """Call this before changing a page's buttons: the focus returns to the same name, or else the same place."""
    focused = page.window().focusWidget()
    if not isinstance(focused, QAbstractButton) or focused not in (before := list(controls(page))):
        return  # a field stays, and must lose neither keys nor its selection
    name, place = focused.accessibleName(), before.index(focused)

    def restore() -> None:
        after = list(controls(page)) if page.window().focusWidget() is page else []
        for control in ([each for each in after if each.accessibleName() == name] or after[: place + 1])[-1:]:
            control.setFocus()

    page.setFocus()  # or the focus would pass from each control that goes to the next, and scroll the page
    QTimer.singleShot(1, page, restore)  # with 0, it would come before the layouts show their new widgets


def show_focus(old: QWidget | None, new: QWidget | None) -> None:
    """Ring a control that was reached without the mouse. A field to type in has its caret and border instead."""
    if new and (old or QGuiApplication.mouseButtons()):  # else its window has only become active again
        new.setProperty("by_mouse", bool(QGuiApplication.mouseButtons()))
    if new and _takes_tab(new) and not new.property("by_mouse"):
        is_typed_in = new.testAttribute(Qt.WidgetAttribute.WA_InputMethodEnabled) and new.property("readOnly") is False
        if not (is_typed_in or new.window().windowType() == Qt.WindowType.Popup):
            FocusRing(new)


class FocusRing(QWidget):
    """Lasts until the focus moves. QFocusFrame, with Fusion, is cut off by the control's parent.

    It lies over its whole host, and so is painted whenever the control moves. An event filter would run Python for
    each event of the control's ancestors, even while Qt destroys them.
    """

    def __init__(self, control: QWidget) -> None:
        area = _scroll_area(control)
        self._host = area.viewport() if area else control.window()
        super().__init__(self._host)
        self._control, self._drawn = control, QRect()
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.resize(_LARGEST_HOST, _LARGEST_HOST)
        application = QApplication.instance()
        assert isinstance(application, QApplication)
        application.focusChanged.connect(self.hide)
        application.focusChanged.connect(self.deleteLater)
        self.show()

    def paintEvent(self, event: QPaintEvent) -> None:
        area = QRect(self.mapFromGlobal(self._control.mapToGlobal(QPoint())), self._control.size())
        gap = _TEXT_GAP if isinstance(self._control, QTextEdit) else _RING_GAP
        area.adjust(-gap, -gap, gap, gap)
        if self._host.isWindow():
            area &= self._host.rect()
        if area != self._drawn:
            self.update(area | self._drawn)
            self._drawn = area
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(QPen(theme.colour("accent"), 2))
            painter.drawRoundedRect(area.toRectF().adjusted(1, 1, -1, -1), 8, 8)


def _takes_tab(widget: QWidget) -> bool:
    return bool(widget.focusPolicy() & Qt.FocusPolicy.TabFocus) and not widget.focusProxy()


def _beyond(widget: QWidget, forward: bool) -> Iterator[QWidget]:
    """The controls from this widget to an end of its window. It may be hidden, as when it has to give up the focus."""
    if forward:
        yield from (control for control in controls(widget) if control is not widget)
    for parent in _ancestors(widget):
        siblings = _children(parent, forward)
        for sibling in siblings[siblings.index(widget) + 1 :]:
            yield from controls(sibling, forward)
        if not forward and _takes_tab(parent):
            yield parent
        widget = parent


def _children(widget: QWidget, forward: bool) -> list[QWidget]:
    """Those in its layout, and then those that float over it, from the top down."""
    layout = widget.layout()
    found = [child for child in widget.findChildren(QWidget, options=_DIRECT) if not child.isWindow()]
    children = list(dict.fromkeys(chain(_laid_out(layout, found) if layout else (), sorted(found, key=QWidget.y))))
    return children if forward else children[::-1]


def _laid_out(layout: QLayout, widgets: list[QWidget]) -> Iterator[QWidget]:
    """Not by `itemAt`: PySide would keep a wrapper for each item, and is not told when Qt deletes the item."""
    parts: list[QWidget | QLayout] = [*widgets, *layout.findChildren(QLayout, options=_DIRECT)]
    by_place = {layout.indexOf(part): part for part in parts}
    for part in (by_place[place] for place in sorted(by_place) if place >= 0):
        yield from _laid_out(part, widgets) if isinstance(part, QLayout) else [part]


def _ancestors(widget: QWidget) -> Iterator[QWidget]:
    while not widget.isWindow() and (parent := widget.parentWidget()):
        yield (widget := parent)


def _scroll_area(widget: QWidget) -> QScrollArea | None:
    """The one whose contents hold the widget."""
    areas = (parent for parent in _ancestors(widget) if isinstance(parent, QScrollArea))
    return next((area for area in areas if area.viewport().isAncestorOf(widget)), None)
