"""The passages of some files, and their order for a question. An index is built in short steps, and is disposable."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from edgespec.chat.attachments import Attachment
from edgespec.chat.embedding import Embedder
from edgespec.chat.excerpts import Passage
from edgespec.chat.search.meaning import MeaningIndex, quota
from edgespec.chat.search.splitting import split
from edgespec.chat.search.words import WordIndex
from edgespec.interrupts import uninterrupted
from edgespec.models.memory import HostBytes
from edgespec.session.results import Reading

_STEP = 256  # passages that are indexed at a time
_STEPS_IN_QUOTA = 32
_IDLE_QUOTAS = 32  # the most that is embedded unasked, since a large folder would take hours
_PASSAGE_BYTES, _VECTOR_BYTES = 160, 200  # that Python needs for each, beside its texts or its values
_CANDIDATES = 64  # of each search
_LEAST_SHARE = 0.5  # of the best score. Weaker matches only distract the model, and take time to read
_FUSION = 4  # the constant of reciprocal rank fusion. It is small, so that the best of each search are sure of a place
_OWN_TURNS = 3  # passages for the question alone, to each one for the question with those before it


class Index:
    def __init__(self, files: Sequence[Attachment], size: int) -> None:
        self.passages: list[Passage] = []
        self._headings: list[str] = []
        self._pieces = chain.from_iterable(split(file, size) for file in files)
        self.characters, self._indexed = sum(len(file.text) for file in files), 0
        self._words, self._meaning = WordIndex(), MeaningIndex()
        self._memory, self._passage_bytes = HostBytes(), 0

    @property
    def embedded(self) -> int:
        return len(self._meaning.vectors)

    def build(self) -> Iterator[Reading]:
        """Index the words that are left, with a pause after each step."""
        while self._add_passages():
            yield Reading("index", min(self._indexed, self.characters), self.characters)

    def embed(self, embedder: Embedder, question: str | None = None) -> Iterator[Reading]:
        """Embed more passages: a quota for a question, its best matches by words first, or with none many quotas."""
        if self._meaning.model != embedder.model:
            self._meaning = MeaningIndex(embedder.model)
        meaning, most = self._meaning, quota(embedder)
        order = chain(self._words.search(question or "", most), range(len(self.passages)))
        missing = (number for number in dict.fromkeys(order) if number not in meaning.vectors)
        wanted = list(islice(missing, max(_IDLE_QUOTAS * most - self.embedded, 0) if question is None else most))
        step = max(most // _STEPS_IN_QUOTA, 1)
        for start in range(0, len(wanted), step):
            yield Reading("embed", start, len(wanted))
            if numbers := [number for number in wanted[start : start + step] if number not in meaning.vectors]:
                texts = [f"{self._headings[number]}\n{self.passages[number].text}" for number in numbers]
                meaning.add(embedder, numbers, texts)
                self._count_memory()

    def search(self, question: str, earlier: str = "", embedder: Embedder | None = None) -> list[int]:
        """The numbers of the best passages, best first. With no match, those at the start.

        A follow-up such as "And why?" has its subject in the `earlier` questions, so those have a share.
        """
        own = self._fused(question, embedder)
        if earlier:
            ranks = {number: float(rank) for rank, number in enumerate(own)}
            for rank, number in enumerate(self._fused(f"{question}\n{earlier}", embedder)):
                ranks[number] = min(rank * _OWN_TURNS + 0.5, ranks.get(number, float("inf")))
            own = sorted(ranks, key=ranks.__getitem__)
        return own or list(range(min(_CANDIDATES, len(self.passages))))

    def _fused(self, question: str, embedder: Embedder | None) -> list[int]:
        rankings = [self._words.search(question, _CANDIDATES, _LEAST_SHARE)]
        if embedder and embedder.model == self._meaning.model:
            rankings.append(self._meaning.search(embedder, question, _CANDIDATES, _LEAST_SHARE))
        scores: Counter[int] = Counter()
        for ranking in rankings:
            scores.update({number: 1 / (_FUSION + rank) for rank, number in enumerate(ranking)})
        return [number for number, _ in scores.most_common()]

    @uninterrupted()
    def _add_passages(self) -> bool:
        pieces = list(islice(self._pieces, _STEP))
        rows = ((passage.text, f"{passage.file} {passage.named_place} {heading}") for passage, heading in pieces)
        self._words.add(rows)
        self.passages += [piece.passage for piece in pieces]
        self._headings += [piece.heading for piece in pieces]
        self._indexed += sum(len(piece.passage.text) for piece in pieces)
        texts = (text for passage, _ in pieces for text in (passage.text, passage.place))
        self._passage_bytes += _PASSAGE_BYTES * len(pieces) + sum(map(sys.getsizeof, texts))
        self._count_memory()
        return bool(pieces)

    def _count_memory(self) -> None:
        vector_bytes = next((_VECTOR_BYTES + vector.nbytes for vector in self._meaning.vectors.values()), 0)
        self._memory.set(self._passage_bytes + self._words.nbytes + self.embedded * vector_bytes)
