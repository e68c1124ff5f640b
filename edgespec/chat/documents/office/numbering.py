"""The numbers of a Word file's lists and headings, which it does not store: Word counts them as it shows them."""

import re

from edgespec.chat.documents.office.package import Element, attribute, child, setting

_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
_MOST_SPELLED = 3999


class Numbering:
    def __init__(self, part: Element) -> None:
        self._abstract = {attribute(each, "abstractNumId"): each for each in part.iter("{*}abstractNum")}
        self._lists = {attribute(each, "numId"): each for each in part.iter("{*}num")}
        self._counts: dict[str, dict[int, int]] = {}  # by level; lists with one abstract definition count together
        self._begun: set[tuple[str, int]] = set()

    def next_label(self, list_id: str, level: int) -> str:
        """Such as "2.1" or "-", for the next paragraph of a list."""
        if (definition := self._level(list_id, level)) is None:
            return ""
        counts = self._counts.setdefault(setting(self._lists[list_id], "abstractNumId"), {})
        restart = setting(self._override(list_id, level), "startOverride")
        if restart and (list_id, level) not in self._begun:
            counts[level] = int(restart)
        else:
            counts[level] = counts[level] + 1 if level in counts else int(setting(definition, "start", "0"))
        self._begun.add((list_id, level))
        for deeper in [each for each in counts if each > level]:
            del counts[deeper]
        if setting(definition, "numFmt") == "bullet":
            return "-"

        def number(place: re.Match[str]) -> str:
            shown = self._level(list_id, int(place[1]) - 1)
            count = counts.setdefault(int(place[1]) - 1, int(setting(shown, "start", "1")))
            return _spelled(count, setting(shown, "numFmt") if child(definition, "isLgl") is None else "decimal")

        return re.sub(r"%([1-9])", number, setting(definition, "lvlText"))

    def _override(self, list_id: str, level: int) -> Element:
        return _at_level(self._lists.get(list_id), "lvlOverride", level)

    def _level(self, list_id: str, level: int) -> Element:
        if (own := child(self._override(list_id, level), "lvl")) is not None:
            return own
        abstract = self._abstract.get(setting(self._lists.get(list_id), "abstractNumId"))
        if style := setting(abstract, "numStyleLink"):
            abstract = next((each for each in self._abstract.values() if setting(each, "styleLink") == style), None)
        return _at_level(abstract, "lvl", level)


def _at_level(parent: Element, tag: str, level: int) -> Element:
    found = () if parent is None else parent.iterchildren(f"{{*}}{tag}")
    return next((each for each in found if attribute(each, "ilvl") == str(level)), None)


def _spelled(count: int, form: str) -> str:
    if form == "none":
        return ""
    if not (0 < count <= _MOST_SPELLED and form.endswith(("Letter", "Roman"))):
        return f"{count:02}" if form == "decimalZero" else str(count)
    text = ""
    if form.endswith("Letter"):
        text = chr(ord("a") + (count - 1) % 26) * ((count + 25) // 26)
    else:
        for letters, value in _ROMAN.items():
            times, count = divmod(count, value)
            text += letters * times
    return text.upper() if form.startswith("upper") else text
