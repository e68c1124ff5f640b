"""The About box."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QDialog, QWidget

import edgespec

from .controls import Label, Logo, column


def show_about(window: QWidget) -> None:
    sheet = QDialog(window)
    sheet.setWindowTitle("About edgespec")
    sheet.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    about = f"Version {edgespec.__version__}\nSpeculative decoding on MLX\nMIT licence. Uses Qt under the LGPL."
    name = Label("edgespec", "display", centre=True)
    sheet.setLayout(column(Logo(96), name, Label(about, "muted", centre=True), margins=(44, 24, 44, 28)))
    sheet.show()
