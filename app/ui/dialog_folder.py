"""Where a file dialog opens."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..preferences import Preferences


@dataclass(frozen=True)
class DialogFolder:
    """Dialogs with the same `key` share one, which lasts between runs."""

    preferences: Preferences
    key: str

    @property
    def path(self) -> str:
        folder = self.preferences.get(self.key, "")
        return folder if os.path.isdir(folder) else str(Path.home())  # noqa: PTH112 (Path's raises where it may not look)

    def chosen(self, names: Sequence[str]) -> list[Path]:
        """The next dialog opens where these were chosen."""
        if paths := [Path(name) for name in names if name]:
            self.preferences.set(self.key, str(paths[0].parent))
        return paths
