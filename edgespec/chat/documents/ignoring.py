"""What `.gitignore` files leave out."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

_MOST_BYTES = 2**20


@dataclass(frozen=True)
class IgnoreRules:
    """The patterns in force in one folder, each with the folder that it is relative to. The last match decides."""

    patterns: tuple[tuple[str, GitIgnoreSpecPattern], ...] = ()

    @classmethod
    def above(cls, folder: Path) -> "IgnoreRules":
        """Those that a folder inherits from the repository that it lies in."""
        rules, lineage = cls(), [folder, *folder.parents]
        if root := next((each for each in lineage if os.path.lexists(each / ".git")), None):
            rules = rules._with(root / ".git/info/exclude", root)
            for parent in reversed(lineage[1 : lineage.index(root) + 1]):
                rules = rules.within(parent)
        return rules

    def within(self, folder: Path) -> "IgnoreRules":
        return self._with(folder / ".gitignore", folder)

    def ignores(self, path: str, is_folder: bool) -> bool:
        for base, pattern in reversed(self.patterns):
            relative = path.removeprefix(base) + "/" * is_folder
            # pathspec also matches what lies within a matching folder, and marks the slash after that folder. Git
            # does not, and it matters where a negation or a nested file has let the folder in.
            if (found := pattern.match_file(relative)) and (
                not found.match.groupdict().get("ps_d") or found.match.end("ps_d") == len(relative)
            ):
                return bool(pattern.include)
        return False

    def _with(self, file: Path, folder: Path) -> "IgnoreRules":
        """As Git does, this passes over a link, a file that cannot be read and a pattern that is not valid."""
        base, added = f"{str(folder).rstrip('/')}/", []
        with contextlib.suppress(OSError):
            if file.is_file() and not file.is_symlink():
                with file.open(encoding="utf-8-sig", errors="surrogateescape") as opened:
                    lines = opened.read(_MOST_BYTES).split("\n")
                for line in lines:
                    with contextlib.suppress(ValueError):
                        added.append((base, GitIgnoreSpecPattern(line)))
        return IgnoreRules((*self.patterns, *(each for each in added if each[1].include is not None)))
