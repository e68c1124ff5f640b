"""The menu that puts the chat on show in a group."""

from collections.abc import Callable
from functools import partial

from PySide6.QtGui import QAction
from PySide6.QtWidgets import QInputDialog, QLineEdit, QMenu, QWidget

from ..workspace import Workspace

_LONGEST = 60  # characters of a name


def fill_groups(menu: QMenu, window: QWidget, workspace: Workspace) -> None:
    menu.clear()
    if not (entry := workspace.entry):
        menu.addAction("None").setEnabled(False)
        return
    chats, chat_id, present = workspace.chats, entry.id, entry.group
    for name in ("", *workspace.library.groups()):
        action = _add(menu, name.replace("&", "&&") or "No Group", partial(chats.set_group, chat_id, name))
        action.setCheckable(True)
        action.setChecked(name == present)
    menu.addSeparator()
    _add(menu, "New Group…", partial(_ask, window, "New Group", "", partial(chats.set_group, chat_id)))
    if present:
        _add(
            menu, "Rename Group…", partial(_ask, window, "Rename Group", present, partial(chats.rename_group, present))
        )


def _add(menu: QMenu, text: str, run: Callable[[], None]) -> QAction:
    action = menu.addAction(text)
    action.setMenuRole(QAction.MenuRole.NoRole)  # or macOS would move a group named Settings into the app menu
    action.triggered.connect(lambda: run())
    return action


def _ask(window: QWidget, title: str, name: str, named: Callable[[str], None]) -> None:
    dialog = QInputDialog(window)
    dialog.setWindowTitle(title)
    dialog.setLabelText("Name of the group")
    dialog.setTextValue(name)
    for field in dialog.findChildren(QLineEdit):
        field.setAccessibleName("Name of the group")
        field.setMaxLength(_LONGEST)
    dialog.textValueSelected.connect(lambda text: named(text) if text.strip() else None)
    dialog.finished.connect(dialog.deleteLater)
    dialog.open()
