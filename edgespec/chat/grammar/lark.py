"""The rules of a grammar in llguidance's Lark, as they are gathered.

Its lexer takes the longest lexeme and never goes back. So a gap is part of the lexeme beside it, and no lexeme may be
empty.
"""

import re

from edgespec.chat.documents.text_files import whole_characters

ANY = "(?s:.*)"
# A space, or a new line and its indent. With no bound, a model could go on with blank space for ever.
GAP = r"(?: |\n{1,2}[ \t]{0,32})?"


def lexeme(pattern: str) -> str:
    """A regular expression as Lark writes it."""
    pattern = whole_characters(pattern)  # as the prompt shows it
    printable = re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029/]", lambda found: f"\\x{{{ord(found[0]):x}}}", pattern)
    return f"/{printable}/"


BLANK = lexeme(GAP.removesuffix("?"))
TEXT = lexeme("(?s:.+)")


class Rules:
    """Each method returns the name of its rule. Rules with the same body are one."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def rule(self, *options: str) -> str:
        return self._named("r{}", " | ".join(options))

    def terminal(self, body: str) -> str:
        """For lexemes that are joined by `&` or `~`."""
        return self._named("T{}", body)

    def shortest(self, body: str) -> str:
        """A lexeme that ends as soon as it matches, even if a longer one could go on."""
        return self._named("r{}[lazy]", body).removesuffix("[lazy]")

    def new_name(self) -> str:
        """For a rule that refers to itself, which `define` then gives its body."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, *options: str) -> None:
        self._lines.append(f"{name}: " + "\n  | ".join(options))

    def _named(self, form: str, body: str) -> str:
        if (form, body) not in self._names:
            self._count += 1
            self._names[form, body] = form.format(self._count)
            self.define(self._names[form, body], body)
        return self._names[form, body]
