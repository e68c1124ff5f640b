"""The files on disk that hold the start of one sequence. docs/state-format.md describes them."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from edgespec.errors import StateError
from edgespec.models.prompt import shared_length
from edgespec.models.protocols import Cache
from edgespec.notices import notice
from edgespec.session.saving.pieces import Pieces, from_pieces
from edgespec.session.saving.prefix_folder import SUFFIX, FolderWriter
from edgespec.session.saving.state_file import VERSION, Section, StateFile, read_state

MARK = "mark"  # the kind of checkpoint that holds the target's windows and recurrent state
_LAYOUT = 2  # of these files. It is part of every name, so those of another are never opened
_NAMED_BY = 16  # a segment's first rows, rounded up to whole chunks, and so the fewest that it has
_SEGMENT_ROWS = 1024  # they end where a sequence has marks, since one just after a segment's start is seldom found


class FileLostError(Exception):
    """A file has been evicted, or was damaged and has been deleted."""


@dataclass(frozen=True)
class Segment:
    """A file with the full-attention rows `held`, of which `used` are those of this sequence."""

    file: StateFile
    held: range
    used: range

    @property
    def id(self) -> str:
        return self.file.record["id"]


class StoredPrefix:
    """Each segment is named by all that comes before it and by its own first rows, so one leads to the next."""

    def __init__(self, folder: Path, weights: str, scope: str, content: Sequence[int], chunk: int) -> None:
        """Prompts share only whole chunks of `chunk` rows, since a row's bits may depend on the rest of its chunk."""
        self.segments: list[Segment] = []
        self.length = 0  # how many items of the content they hold
        self._folder, self._weights, self._content = folder, weights, content
        self._chunk, self._least = chunk, _rounded_up(_NAMED_BY, chunk)
        self._pieces: dict[str, Set[str]] = {}  # those that each file was seen to hold
        self._before = hashlib.sha256(json.dumps([VERSION, _LAYOUT, weights, scope, chunk]).encode())
        self._follow()

    def checkpoints(self, kind: str) -> dict[int, str]:
        """The names of those that serve this sequence, by length. A drafter's also serves shorter ones."""
        segments, found = {segment.id: segment for segment in self.segments}, {}
        for name in (path.name for path in self._folder.glob(f"*-{kind}{SUFFIX}")):
            owner, length, *_ = name.split("-")
            if owner in segments and length.isdecimal() and (kind != MARK or int(length) <= segments[owner].used.stop):
                found[min(int(length), segments[owner].used.stop)] = name
        return found

    # Reading, on the thread that owns MLX

    def read_rows(self, cache: Cache, wanted: range) -> Iterator[Mapping[str, mx.array]]:
        """The parts of these rows, in order. `cache` is any cache of the model."""
        for segment in self.segments:
            if rows := range(max(wanted.start, segment.used.start), min(wanted.stop, segment.used.stop)):
                with self._deleting_if_unfit(segment.file.path.name):
                    arrays = segment.file.read("rows")
                yield cache.full_rows(arrays, segment.held, rows)

    def read_checkpoint(self, name: str) -> dict[str, Section]:
        record = self._open(name).record
        arrays: dict[str, mx.array] = {}
        try:
            for source, pieces in record["sources"].items():
                file = self._open(source)
                if not _pieces_in(file) >= set(pieces):  # it was evicted, and has come back with others
                    raise FileLostError
                with self._deleting_if_unfit(source):
                    arrays |= file.read("pieces", pieces)
        except FileLostError:
            (self._folder / name).unlink(missing_ok=True)
            raise
        return from_pieces(record["layout"], arrays)

    # Writing, on any thread

    def write_rows(self, writer: FolderWriter, cache: Cache, exported: Mapping[str, np.ndarray]) -> None:
        """Add the rows that are missing, from the cache's export, for as long as there is room."""
        total, kept = len(self._content) - len(self._content) % self._chunk, 0
        while True:
            for segment in self.segments[kept:]:
                writer.keep(segment.file.path.name)
            start, kept = self.length, len(self.segments)
            if total - start < self._least:
                return
            end = _rounded_up(start + self._least, _SEGMENT_ROWS)
            end = end if end + self._least <= total else total
            name = self._next_name()
            record = self._record(name, id=self._digest(end), content=self._content[start:end])
            rows = Section({}, cache.full_rows(exported, range(cache.length), range(start, end)))
            if not writer.add(name, record, {"rows": rows}):
                return
            self._follow()
            if self.length == start:  # someone has deleted it
                return

    def keep_checkpoint(self, writer: FolderWriter, name: str) -> dict[str, str] | None:
        """Count it as used, with the files that hold its pieces. Returns each piece's file, or None if one is lost."""
        with suppress(FileLostError):
            sources = self._open(name).record["sources"]
            for source in sources.keys() - self._pieces.keys():
                self._pieces[source] = _pieces_in(self._open(source))
            is_whole = all(self._pieces[source] >= set(pieces) for source, pieces in sources.items())
            if is_whole and all(map(writer.keep, [*sources, name])):
                return {piece: source for source, pieces in sources.items() for piece in pieces}
        return None

    def write_checkpoint(
        self, writer: FolderWriter, kind: str, length: int, pieces: Pieces, known: Mapping[str, str]
    ) -> dict[str, str]:
        """It refers to the `known` pieces, by their files, and holds the rest. Returns each piece's file."""
        owner = next(segment for segment in self.segments if length <= segment.used.stop)
        name = f"{owner.id}-{length}-{kind}{SUFFIX}"
        sources: dict[str, list[str]] = {}
        for piece in pieces.arrays:
            sources.setdefault(known[piece] if piece in known and writer.keep(known[piece]) else name, []).append(piece)
        own = Section({}, {piece: pieces.arrays[piece] for piece in sources.get(name, ())})
        self._pieces.pop(name, None)
        if not writer.add(name, self._record(name, layout=pieces.layout, sources=sources), {"pieces": own}):
            return {}
        return {piece: source for source, held in sources.items() for piece in held}

    def _follow(self) -> None:
        with suppress(FileLostError):
            while len(self._content) - (start := self.length) >= self._least:
                file = self._open(self._next_name())
                held = range(start, start + len(file.record["content"]))
                shared = shared_length(file.record["content"], self._content[start : held.stop])
                shared -= shared % self._chunk
                if shared < self._least:
                    return
                self.segments.append(Segment(file, held, held[:shared]))
                self._before.update(self._bytes(start + shared))
                self.length += shared

    def _next_name(self) -> str:
        return self._digest(self.length + self._least) + SUFFIX

    def _digest(self, end: int) -> str:
        digest = self._before.copy()
        digest.update(self._bytes(end))
        return digest.hexdigest()[:32]

    def _bytes(self, end: int) -> bytes:
        return np.array(self._content[self.length : end], "<i8").tobytes()

    def _record(self, name: str, **fields: Any) -> dict[str, Any]:
        return {"kind": "prefix", "name": name, "weights": self._weights, **fields}

    def _open(self, name: str) -> StateFile:
        path = self._folder / name
        if not path.exists():
            raise FileLostError
        with self._deleting_if_unfit(name):
            file = read_state(path, prefix=True)
            if file.record.get("weights") != self._weights:
                raise StateError(f"{path} is from other weights.")
            if file.record.get("name") != name:
                raise StateError(f"{path} is from another prompt.")
            if not file.is_whole:
                raise StateError(f"{path} is damaged or cut off.")
            return file

    @contextmanager
    def _deleting_if_unfit(self, name: str) -> Iterator[None]:
        try:
            yield
        except StateError as error:
            with suppress(FileNotFoundError):
                (self._folder / name).unlink()
                notice(f"A file was dropped from the cache on disk: {str(error).partition('. ')[0].rstrip('.')}.")
            raise FileLostError from None


def _pieces_in(file: StateFile) -> Set[str]:
    return file.sections["pieces"].arrays.keys()


def _rounded_up(rows: int, step: int) -> int:
    return -(-rows // step) * step
