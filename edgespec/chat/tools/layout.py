"""A call format as regular expressions, in the syntax that Python and llguidance share."""

import json
import re
from collections.abc import Iterable

from edgespec.chat.tools.formats import CallFormat

NAME = r"[\w.:/\-]+"
BARE_KEY = r"[^\s,=:(){}<>\x22'][^\n,=:(){}<>\x22']*"
NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+\-]?[0-9]+)?"
WORDS = {"true": True, "false": False, "null": None}
PYTHON_WORDS = {"True": True, "False": False, "None": None}

_HEADER_WORD = r"(?:<\|channel\|>(?:commentary|analysis)|(?: ?<\|constrain\|> ?| )[a-z]{1,16})"
_VARYING = {
    "$id": "[A-Za-z0-9]{1,32}",
    "$type": "(?P<type>string|number|integer|boolean|null|array|object|true|false)",
    "$call_id": r"(?:\[CALL_ID\][A-Za-z0-9]{1,32})?",
    "$id_field": r'(?:, ?"id": ?"[A-Za-z0-9_\-]{0,64}")?',
    "$header": f"{_HEADER_WORD}{{0,3}} ?",
}
_SPECIAL = re.compile(r"[\\.^$|?*+()\[\]{}]")


def literal(text: str) -> str:
    """Unlike `re.escape`, this writes no escape that Rust's syntax lacks."""
    return _SPECIAL.sub(r"\\\g<0>", text)


def one_of(texts: Iterable[str]) -> str:
    """Any of some texts, the longest first. With no texts, it matches nothing."""
    options = [literal(text) for text in sorted(texts, key=len, reverse=True)]
    return f"(?:{'|'.join(options)})" if options else r"[^\s\S]"


class Layout:
    """The pieces of a call, in order. No piece begins or ends with blank space that its neighbour could match too.

    opening  before_name NAME after_name  (before_key KEY after_key VALUE after_value)...  tail  closing
    """

    def __init__(self, format: CallFormat, gap: str = r"\s*") -> None:
        """`gap` matches the blank space that may stand between two pieces."""
        self.format, self.gap = format, gap
        before_name, after_name, tail = re.split(r"\$name|\$arguments", format.call)
        before_key, after_key, after_value = re.split(r"\$key|\$value", format.argument)

        self.list_opening = rf"\[{gap}" if format.listed else ""
        self.opening = literal(format.opening) + (gap if format.opening and (before_name or format.listed) else "")
        self.opening += self.list_opening
        self.before_name, self.after_name = self._pattern(before_name), self._pattern(after_name)
        self.namespace = f"(?:{literal(format.namespace)})?" if format.namespace else ""
        self.before_key, self.after_key = self._pattern(before_key), self._pattern(after_key.rstrip("\n"))
        self.after_value = self._pattern(after_value.lstrip("\n"))
        self.tail = self._pattern(tail)
        self.closing = gap.join(filter(None, [r"\]" if format.listed else "", literal(format.closing)]))

        # What shows that a name is over, where the format writes nothing after it.
        self.name_end = self.after_name or rf"(?=\s*(?:{self.before_key}|{self.closing}))"
        self.has_json_keys = before_key == '"'
        # The line end on each side of a value that sets it apart from its tags, and is no part of it.
        self.margin = "\n" if after_key.endswith("\n") else ""
        # What closes the arguments. The rest of the tail says nothing more, so a model may leave it out.
        self.short_tail = "" if format.is_tagged else literal(tail[0])
        # How the tag of an argument begins. A value that holds it is likely to hold the tag that ends a value too.
        self.argument_tag = literal(before_key.split(" ")[0].rstrip("=>"))
        # From one call's tail to the next one's name, within one pair of marks. None where that could be any word.
        separator = f",{gap}" if format.listed else f"(?:[,;]{gap})?"
        has_start = format.listed or (before_name and not format.namespace)
        self.next_call = separator + self.before_name if has_start else None

    def one_of_keys(self, keys: Iterable[str]) -> str:
        """The pattern for any of some keys, between `before_key` and `after_key`."""
        if self.has_json_keys:
            keys = dict.fromkeys(
                json.dumps(key, ensure_ascii=is_ascii)[1:-1] for key in keys for is_ascii in (False, True)
            )
        return one_of(keys)

    @property
    def any_key(self) -> str:
        """A key that the schema does not name."""
        if self.has_json_keys:
            return r'(?:[^"\\\n]|\\.)*'
        return r'[^<>"\n]+' if self.format.is_tagged else BARE_KEY

    def unwrapped(self, between_tags: str) -> str:
        """The text of a value, less what the format puts around it."""
        text = between_tags.removeprefix(self.margin).removesuffix(self.margin)
        opening, closing = self.format.verbatim or ("", "")
        is_wrapped = text.startswith(opening) and text.endswith(closing)
        return text.removeprefix(opening).removesuffix(closing) if is_wrapped else text

    def _pattern(self, piece: str) -> str:
        # JSON may be laid out over several lines.
        spaced = re.sub(r'(?<=\{)(?=")|(?<=\})(?=[$}])|(?<=")(?=:)', " ", piece)
        spaced = spaced.replace(" $id_field", "$id_field ")
        parts = re.findall(r"\$\w+|\s+|[^$\s]+", spaced)
        return "".join(self.gap if part.isspace() else _VARYING.get(part) or literal(part) for part in parts)
