"""Search by words: BM25, in an FTS5 table in memory."""

import re
import sqlite3
import unicodedata
import weakref
from collections.abc import Iterable
from itertools import groupby, pairwise

# FTS5 has no tokenizer for scripts without spaces, and its trigrams miss words of two characters. So each character of
# these scripts is made a token, and a question's are looked up as phrases of two. Korean joins particles to its words.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003134f]"
)
_TABLE = """CREATE VIRTUAL TABLE passages USING fts5 (
    text, context, content = '', tokenize = "porter unicode61 remove_diacritics 2 categories 'L* N* M*'"
)"""
_CONTEXT_WEIGHT = 0.5
_MOST_TERMS, _MOST_CHARACTERS = 256, 2000  # of a question; and at each of its ends
# BM25 takes a word that a document seldom has for a telling one, and manuals seldom ask questions.
_ASKING_WORDS = """a about an and any are as at be been but by can could did do does for from get had has have how i if
in into is it its me my of on or please s should so some t tell than that the their them then there these they this to
was we were what when where which who why will with would you your"""
_ASKING = frozenset(_ASKING_WORDS.split())


class WordIndex:
    """Passages are numbered from 0, in the order in which they were added."""

    def __init__(self) -> None:
        self._sql = sqlite3.connect(":memory:", check_same_thread=False)  # a session may pass to another thread
        weakref.finalize(self, self._sql.close)
        self._sql.execute(_TABLE)

    def add(self, first: int, passages: Iterable[tuple[str, str]]) -> None:
        """Each is its text, and words that say where it stands."""
        rows = ((number, _spaced(text), _spaced(context)) for number, (text, context) in enumerate(passages, first))
        with self._sql:
            self._sql.executemany("INSERT INTO passages (rowid, text, context) VALUES (?, ?, ?)", rows)

    def search(self, question: str, limit: int) -> list[int]:
        """The passages with any of its words, best first."""
        if not (terms := _terms(question)):
            return []
        query = "SELECT rowid FROM passages WHERE passages MATCH ? ORDER BY bm25(passages, 1, ?), rowid LIMIT ?"
        match = " OR ".join(f'"{term}"' for term in terms)
        return [number for (number,) in self._sql.execute(query, (match, _CONTEXT_WEIGHT, limit))]


def _spaced(text: str) -> str:
    if text.isascii():
        return text
    whole = unicodedata.normalize("NFKC", text).encode(errors="replace").decode()
    return _UNSPACED.sub(r" \g<0> ", whole)


def _terms(question: str) -> list[str]:
    """Words and pairs of them. They hold only letters, digits and marks, so none is FTS5's syntax."""
    if len(question) > 2 * _MOST_CHARACTERS:
        question = f"{question[-_MOST_CHARACTERS:]} {question[:_MOST_CHARACTERS]}"
    runs = groupby(_spaced(question).lower(), lambda character: unicodedata.category(character)[0] in "LNM")
    words = ["".join(run) for is_word, run in runs if is_word]
    pairs = [f"{first} {second}" for first, second in pairwise(words) if not {first, second} & _ASKING]
    return list(dict.fromkeys([*pairs, *(word for word in words if word not in _ASKING)]))[-_MOST_TERMS:]
