"""Drafting with a smaller model that shares the target's tokenizer."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from edgespec import limits
from edgespec.drafters.hints import hint_after, takes_hints
from edgespec.drafters.protocol import Context, DraftState, DraftWriter, RuledWriter
from edgespec.drafters.reader import MOST_BEHIND, Reader
from edgespec.drafters.view import Swap, View, length_in_view
from edgespec.mlx_kernels.calls import DraftRules
from edgespec.models.loading.quantizing import leaves
from edgespec.models.model import Model
from edgespec.models.prompt import shared_length
from edgespec.models.protocols import Arrays
from edgespec.models.runners.fused import FusedRunner
from edgespec.models.tokenizer import Tokenizer

_PICTURE_ROWS = 1024  # encoding a tile takes about as long as reading this many


def same_vocabulary(own: Tokenizer, target: Tokenizer) -> bool:
    """Whether every id that both define has the same text, and the special tokens agree."""
    texts = {token: text for text, token in target.table.items()}
    specials = [(token, target.special_tokens[role]) for role, token in own.special_tokens.items()]
    return all(texts.get(token, text) == text for text, token in own.table.items()) and all(
        ours == theirs or None in (ours, theirs) for ours, theirs in specials
    )


def weight_bytes(model: Model, *, experts: bool) -> int:
    layers = [layer for layer in leaves(model.module).values() if experts or not hasattr(layer, "num_experts")]
    return sum(array.nbytes for layer in layers for array in layer.values() if isinstance(array, mx.array))


class ModelDrafter:
    name = "model"
    taps: tuple[int, ...] = ()
    longest = limits.DRAFT_TOKENS
    free = False

    def __init__(self, model: Model, target: Model) -> None:
        self.model = model
        self.identity, self.nbytes = model.identity, model.nbytes
        self.size = weight_bytes(model, experts=False) / weight_bytes(target, experts=True)  # it errs low

    def begin(self) -> DraftState:
        return ModelState(Reader(self.model))

    def propose_all(self, states: Sequence[Any], contexts: Sequence[Context], drafts: Sequence[DraftWriter]) -> None:
        states[0].propose_together(states, contexts, drafts)


class ModelState(DraftState):
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._view: View | None = None
        self._swaps: list[Swap] = []  # of the view that the cache was filled from

    def backlog(self, context: Context) -> int:
        context, read = self._in_view(context), self._reader.end
        unseen = sum(rows.start >= read for rows, _ in context.prompt.embedded)
        return min(len(context.tokens) - read, MOST_BEHIND) + _PICTURE_ROWS * unseen

    def bytes_for(self, tokens: int) -> int:
        return self._reader.bytes_for(length_in_view(tokens, self._swaps))

    def propose(self, context: Context, draft: DraftWriter) -> None:
        self.propose_together([self], [context], [draft])

    @staticmethod
    def propose_together(
        states: Sequence["ModelState"], contexts: Sequence[Context], drafts: Sequence[DraftWriter]
    ) -> None:
        readers = [state._reader for state in states]
        contexts = [state._in_view(context) for state, context in zip(states, contexts, strict=True)]
        for index, (reader, context) in enumerate(zip(readers, contexts, strict=True)):
            if reader.lags(len(context.tokens)):
                for other, theirs in zip(readers[:index], contexts, strict=False):
                    reader.borrow(other, _shared_rows(context, theirs))
            reader.catch_up(context.tokens, context.prompt)
        if not takes_hints(readers[0].model, len(readers)):
            _draft_in_step(readers, contexts, drafts)
        elif rules := _native_rules(readers[0], contexts[0], drafts[0]):
            drafts[0].copy(*readers[0].draft(contexts[0].tokens, rules))
        else:
            _draft_with_hints(readers[0], contexts[0], drafts[0])

    def accept(self, count: int) -> None:
        self._reader.accept(count)

    def rewind(self, length: int) -> None:
        self._reader.keep(length_in_view(length, self._swaps))

    def fork(self) -> "ModelState":
        fork = ModelState(self._reader.fork())
        fork._view, fork._swaps = self._view, self._swaps
        return fork

    def export(self) -> Arrays:
        arrays = self._reader.export()
        return {**arrays, "swaps": mx.array(self._swaps)} if arrays and self._swaps else arrays

    def load(self, arrays: Arrays) -> None:
        self._swaps = [(int(start), int(end), int(rows)) for start, end, rows in arrays.get("swaps", ())]
        self._reader.load({name: array for name, array in arrays.items() if name != "swaps"})

    def _in_view(self, context: Context) -> Context:
        """The context in this model's own rows. The cache has been rewound to what it shares with the last one."""
        if not context.prompt.embedded:
            self._swaps = []
            return context
        if self._view is None or self._view.source is not context.prompt:
            self._view = View(context.prompt, self._reader.model.vision)
        self._swaps = self._view.swaps
        return self._view.of(context)


def _draft_in_step(readers: Sequence[Reader], contexts: Sequence[Context], drafts: Sequence[DraftWriter]) -> None:
    """Each pass serves all the sequences that still want a token. The tokens stay on the device."""
    unread = {index: mx.array(list(contexts[index].tokens[reader.end :])) for index, reader in enumerate(readers)}
    is_first = True
    while unread:
        batch = [readers[index].rows(tokens, contexts[index].prompt, 1) for index, tokens in unread.items()]
        logits = readers[0].model.runner.run(batch).logits
        assert logits is not None
        if is_first:
            for reader in readers:
                reader.settle()
        rows = logits.split(len(batch)) if len(batch) > 1 else [logits]
        drawn = {index: drafts[index].draw(row) for index, row in zip(unread, rows, strict=True)}
        unread, is_first = {index: token for index, token in drawn.items() if drafts[index].room}, False


def _native_rules(reader: Reader, context: Context, draft: DraftWriter) -> DraftRules | None:
    """None unless the whole draft can be left to the native loop."""
    is_plain = context.prompt.positions(reader.end, reader.end + 1) is None
    if is_plain and draft.room and isinstance(reader.model.runner, FusedRunner) and isinstance(draft, RuledWriter):
        return draft.rules()
    return None


def _draft_with_hints(reader: Reader, context: Context, draft: DraftWriter) -> None:
    """The native loop does the same."""
    tokens = list(context.tokens)
    while draft.room:
        hint = hint_after(tokens, draft.room - 1)
        rows = reader.rows(mx.array(tokens[reader.end :] + hint), context.prompt, 1 + len(hint))
        logits = reader.model.runner.run([rows]).logits
        assert logits is not None
        if len(tokens) == len(context.tokens):
            reader.settle(less=len(hint))
        for row, hinted in enumerate([*hint, None]):
            tokens.append(int(draft.draw(logits[row : row + 1])))
            if tokens[-1] != hinted or not draft.room:
                break
        reader.trim(len(tokens) - 1)


def _shared_rows(own: Context, other: Context) -> int:
    if own.scope != other.scope:
        return 0
    shared = min(shared_length(own.tokens, other.tokens), len(own.tokens) - 1)
    if own.prompt.embedded or other.prompt.embedded:
        return min(shared, own.prompt.resumable(shared_length(own.prompt.content, other.prompt.content)))
    return shared
