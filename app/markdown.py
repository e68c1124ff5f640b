"""Markdown as a flat list of styled lines, parsed as it grows. Raw HTML stays text and images become links."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from pygments.lexer import Lexer
from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, Text, _TokenType
from pygments.util import ClassNotFound

from .maths import find_maths

Kind = Literal["text", "item", "heading", "formula", "rule", "code_start", "code", "code_end", "header", "row"]

_LINE_END = re.compile(r"\r\n?|\n")
_BREAK = "\N{LINE SEPARATOR}"
_LONG_PARAGRAPH = 4000  # characters
_SENTENCE_START, _WORD_START = (re.compile(before + r"(?=[^\W\d_])") for before in (r"(\n|[.!?] |。)", r"\s"))
_WORD = re.compile(r"[^\W\d_]\S*")
_OPEN_CODE_LINES = 24  # lexed together, so that most constructs are seen whole
_CODE_COLOURS = {
    Comment: "muted",
    Generic.Deleted: "danger",
    Generic.Inserted: "green",
    Keyword: "violet",
    Name.Builtin: "pink",
    Name.Class: "blue",
    Name.Decorator: "amber",
    Name.Function: "blue",
    Name.Tag: "blue",
    Number: "amber",
    Operator.Word: "violet",
    String: "green",
}


_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("reference")
_PARSER.use(find_maths)


@dataclass(frozen=True)
class Span:
    text: str
    start: int  # where it stands in the Markdown
    styles: tuple[str, ...] = ()  # any of "strong", "em", "s", "code" and, for a formula, "display"
    colour: str = ""
    link: str = ""
    tex: str = ""  # of a formula, whose source is `text`


@dataclass(frozen=True)
class Restart:
    """Parsing `opening + text[offset:]` gives a line and all that follow it, after one line for any opening."""

    offset: int = 0
    opening: str = ""  # the first line of a fence, or the header of a table


@dataclass(frozen=True)
class Line:
    """A paragraph, a line of code or a table's row. Only rows have more than one cell."""

    kind: Kind
    cells: tuple[tuple[Span, ...], ...] = ((),)
    label: str = ""  # an item's marker, a heading's tag, a fence's language, or a letter for each column's alignment
    lists: int = 0  # how many lists and quotes enclose it
    quotes: int = 0
    restart: Restart | None = field(default=None, compare=False)

    @property
    def right_to_left(self) -> bool:
        """By most of its words, or else the first, since a sentence in Arabic may well begin with a Latin name."""
        text = " ".join(span.text for cell in self.cells for span in cell if not (span.tex or "code" in span.styles))
        if self.kind == "code" or text.isascii():
            return False
        words = [unicodedata.bidirectional(word[0]) in ("R", "AL") for word in _WORD.findall(text)]
        return bool(words) and 2 * sum(words) + words[0] > len(words)


class Markdown:
    """Only the lines that could still change are parsed again, so a late update costs what an early one does."""

    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.text = ""
        self._settled, self._restart = 0, Restart()

    def update(self, text: str) -> int:
        """Returns how many lines at the start are unchanged."""
        if not text.startswith(self.text):
            self._settled, self._restart = 0, Restart()
        self.text = text
        first, fresh = self._settled, _Reader(text, self._restart).lines()
        pairs = list(zip(self.lines[first:], fresh, strict=False))
        unchanged = next((index for index, (old, new) in enumerate(pairs) if old != new), len(pairs))
        self.lines[first:] = fresh
        for index, line in enumerate(fresh, first):
            if line.restart:
                self._settled, self._restart = index, line.restart
        return first + unchanged


class _Reader:
    """One pass over the text from a restart on."""

    def __init__(self, text: str, restart: Restart) -> None:
        self._source = restart.opening + text[restart.offset :]
        self._shift = restart.offset - len(restart.opening)
        self._skip = int(bool(restart.opening))
        self._starts = [0, *(end.end() for end in _LINE_END.finditer(self._source))]
        self._cursor = 0

    def lines(self) -> list[Line]:
        try:
            return list(self._blocks(SyntaxTreeNode(_PARSER.parse(self._source)), Line("text")))[self._skip :]
        except RecursionError:  # emphasis nested a thousand deep
            return [Line("text", ((Span(self._source, self._shift),),))]

    def _blocks(self, parent: SyntaxTreeNode, base: Line) -> Iterator[Line]:
        for node in parent.children:
            assert node.map
            self._cursor = self._starts[node.map[0]]
            lines = list(self._block(node, base))
            if lines and not (base.lists or base.quotes):
                lines[0] = replace(lines[0], restart=self._restart_at(node.map[0]))
            yield from lines

    def _block(self, node: SyntaxTreeNode, base: Line) -> Iterator[Line]:
        match node.type:
            case "paragraph" if node.level == 0 and len(node.children[0].content) > _LONG_PARAGRAPH:
                yield from self._pieces(node, base)
            case "paragraph":
                yield from _with_formulas_apart(list(self._spans(node)), base)
            case "heading":
                yield replace(base, kind="heading", label=node.tag, cells=(tuple(self._spans(node)),))
            case "hr":
                yield replace(base, kind="rule")
            case "blockquote":
                yield from self._blocks(node, replace(base, quotes=base.quotes + 1))
            case "bullet_list" | "ordered_list":
                yield from self._blocks(node, base)
            case "list_item":
                inner = replace(base, lists=base.lists + 1)
                lines = list(self._blocks(node, inner))
                first = lines.pop(0) if lines and lines[0].kind == "text" and lines[0].quotes == base.quotes else inner
                yield replace(first, kind="item", label=f"{node.info}." if node.info else "•")
                yield from lines
            case "table":
                yield from self._table(node, base)
            case _:
                yield from self._code(node, base)

    def _pieces(self, paragraph: SyntaxTreeNode, base: Line) -> Iterator[Line]:
        """A paragraph is parsed and laid out whole, so an endless one is cut, always before a letter."""
        assert paragraph.map
        start, end = self._cursor, self._start_of(paragraph.map[1])
        while start < end:
            least = start + _LONG_PARAGRAPH
            cut = _SENTENCE_START.search(self._source, least, min(least + 500, end))
            cut = cut or _WORD_START.search(self._source, least + 500, end)
            self._cursor, stop = start, cut.end() if cut else end
            spans = self._spans(SyntaxTreeNode(_PARSER.parseInline(self._source[start:stop].strip())))
            yield replace(base, cells=(tuple(spans),), restart=Restart(start + self._shift))
            start = stop

    def _spans(self, parent: SyntaxTreeNode, styles: tuple[str, ...] = (), link: str = "") -> Iterator[Span]:
        for node in parent.children:
            match node.type:
                case "text" if node.content:
                    yield Span(node.content, self._find(node.content), styles, link=link)
                case "code_inline":
                    yield Span(node.content, self._find(node.content), (*styles, "code"), link=link)
                case "maths":
                    shown = styles if node.markup in ("inline", "dollar") else (*styles, "display")
                    yield Span(node.content.replace("\n", _BREAK), self._find(node.content), shown, tex=node.info)
                case "softbreak" | "hardbreak":
                    yield Span(_BREAK, self._cursor + self._shift)
                case "link" | "image":
                    address = str(node.attrs.get("href") or node.attrs.get("src", ""))
                    yield from list(self._spans(node, styles, address)) or [Span(address, self._find(address))]
                case "strong" | "em" | "s":
                    yield from self._spans(node, (*styles, node.type), link)
                case "inline":
                    yield from self._spans(node)

    def _table(self, table: SyntaxTreeNode, base: Line) -> Iterator[Line]:
        assert table.map
        opening = self._source[self._starts[table.map[0]] : self._start_of(table.map[0] + 2)]
        for index, row in enumerate(row for section in table.children for row in section.children):
            assert row.map
            self._cursor = self._starts[row.map[0]]
            yield replace(
                base,
                kind="row" if index else "header",
                cells=tuple(tuple(self._spans(cell)) for cell in row.children),
                label="".join(str(cell.attrs.get("style", ":l")).partition(":")[2][0] for cell in row.children),
                restart=self._restart_at(row.map[0], opening) if index and table.level == 0 else None,
            )

    def _code(self, node: SyntaxTreeNode, base: Line) -> Iterator[Line]:
        assert node.map
        fenced = node.type == "fence"
        first = node.map[0] + fenced
        opening = self._source[self._cursor : self._start_of(first)]
        language = "".join(node.info.split()[:1])
        yield replace(base, kind="code_start", label=language)
        self._cursor = self._start_of(first)
        for index, (pieces, self_contained) in enumerate(_highlighted(node.content, language)):
            restartable = fenced and node.level == 0 and self_contained and index >= _OPEN_CODE_LINES
            yield replace(
                base,
                kind="code",
                cells=(tuple(Span(text, self._find(text), colour=colour) for text, colour in pieces),),
                restart=self._restart_at(first + index, opening) if restartable else None,
            )
        yield replace(base, kind="code_end")

    def _find(self, text: str) -> int:
        """Where shown text comes from. Escapes and entities are not found, and count from where they begin."""
        found = self._source.find(text, self._cursor, self._cursor + len(text) + 200)
        if found < 0:
            return self._cursor + self._shift
        self._cursor = found + len(text)
        return found + self._shift

    def _start_of(self, line: int) -> int:
        return self._starts[line] if line < len(self._starts) else len(self._source)

    def _restart_at(self, line: int, opening: str = "") -> Restart | None:
        """None until the next line is whole too, since that can still change what this one is."""
        return Restart(self._starts[line] + self._shift, opening) if line + 2 < len(self._starts) else None


def _with_formulas_apart(spans: list[Span], base: Line) -> Iterator[Line]:
    """A displayed formula that is alone on its line of a paragraph becomes a line of its own."""
    start = 0
    for index, span in enumerate(spans):
        around = spans[max(index - 1, 0) : index] + spans[index + 1 : index + 2]
        if "display" in span.styles and all(other.text == _BREAK for other in around):
            if index - 1 > start:
                yield replace(base, cells=(tuple(spans[start : index - 1]),))
            yield replace(base, kind="formula", cells=((span,),))
            start = index + 2
    if start < len(spans) or not spans:
        yield replace(base, cells=(tuple(spans[start:]),))


def _highlighted(code: str, language: str) -> Iterator[tuple[list[tuple[str, str]], bool]]:
    """Each line as (text, colour) pieces, and whether it begins outside any string or comment."""
    if not code:
        return
    pieces: list[tuple[str, str]] = []
    self_contained = True
    code = code.removesuffix("\n") + "\n"
    tokens = [(token, text) for _, token, text in _lexer(language).get_tokens_unprocessed(code)]
    faithful = "".join(text for _, text in tokens) == code  # a few lexers drop or rewrite what they are given
    for token, text in tokens if faithful else [(Text, code)]:
        colour = _colour(token)
        for index, part in enumerate(text.split("\n")):
            if index:
                yield pieces, self_contained
                pieces, self_contained = [], token in Text or token in Comment.Single or not colour
            if pieces and pieces[-1][1] == colour:
                pieces[-1] = (pieces[-1][0] + part, colour)
            elif part:
                pieces.append((part, colour))


@lru_cache(64)
def _lexer(language: str) -> Lexer:
    try:
        return get_lexer_by_name(language or "text")
    except ClassNotFound:
        return TextLexer()


@lru_cache(256)
def _colour(token: _TokenType) -> str:
    return _CODE_COLOURS.get(token) or (_colour(token.parent) if token.parent else "")
