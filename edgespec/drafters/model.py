"""Drafting with a smaller model that shares the target's tokenizer."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from edgespec import limits
from edgespec.drafters.cache import MOST_BACKLOG, DraftCache
from edgespec.drafters.hints import hint_after, takes_hints
from edgespec.drafters.pictures import DraftPrompt, PictureRows, draft_length
from edgespec.drafters.protocol import Context, DraftState, DraftWriter, NativeWriter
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


class ModelDrafter:
    name = "model"
    taps: tuple[int, ...] = ()
    longest = limits.DRAFT_TOKENS
    free = False

    def __init__(self, model: Model, target: Model) -> None:
        self.model = model
        self.identity, self.nbytes = model.identity, model.nbytes
        dense = [layer for layer in leaves(model.module).values() if not hasattr(layer, "num_experts")]
        arrays = [array for layer in dense for array in layer.values() if isinstance(array, mx.array)]
        self.size = sum(array.nbytes for array in arrays) / target.nbytes  # it errs low, since experts are left out

    def begin(self) -> DraftState:
        return ModelState(DraftCache(self.model))

    def propose_all(self, states: Sequence[Any], contexts: Sequence[Context], drafts: Sequence[DraftWriter]) -> None:
        states[0].propose_together(states, contexts, drafts)


class ModelState(DraftState):
    def __init__(self, cache: DraftCache) -> None:
        self._cache = cache
        self._draft_prompt: DraftPrompt | None = None
        self._swaps: list[PictureRows] = []  # of the prompt that the cache was filled from

    def backlog(self, context: Context) -> int:
        context, read = self._own_context(context), self._cache.end
        unseen = sum(rows.start >= read for rows, _ in context.prompt.embedded)
        return min(len(context.tokens) - read, MOST_BACKLOG) + _PICTURE_ROWS * unseen

    def read_ahead(self, context: Context, end: int, most: int) -> bool:
        own = self._own_context(context)
        return self._cache.read_ahead(own.tokens[: draft_length(end, self._swaps)], own.prompt, most)

    def bytes_for(self, tokens: int) -> int:
        return self._cache.bytes_for(draft_length(tokens, self._swaps))

    def propose(self, context: Context, draft: DraftWriter) -> None:
        self.propose_together([self], [context], [draft])

    @staticmethod
    def propose_together(
        states: Sequence["ModelState"], contexts: Sequence[Context], drafts: Sequence[DraftWriter]
    ) -> None:
        caches = [state._cache for state in states]
        contexts = [state._own_context(context) for state, context in zip(states, contexts, strict=True)]
        for index, (cache, context) in enumerate(zip(caches, contexts, strict=True)):
            if cache.lags(len(context.tokens)):
                for other, theirs in zip(caches[:index], contexts, strict=False):
                    cache.borrow(other, _shared_rows(context, theirs))
            cache.catch_up(context.tokens, context.prompt)
        if not takes_hints(caches[0].model, len(caches)):
            _draft_batched(caches, contexts, drafts)
        elif rules := _native_rules(caches[0], contexts[0], drafts[0]):
            drafts[0].copy(*caches[0].draft(contexts[0].tokens, rules))
        else:
            _draft_with_hints(caches[0], contexts[0], drafts[0])

    def accept(self, count: int) -> None:
        self._cache.accept(count)

    def rewind(self, length: int) -> None:
        self._cache.keep(draft_length(length, self._swaps))
        self._swaps = [swap for swap in self._swaps if swap[0] < length]

    def fork(self) -> "ModelState":
        fork = ModelState(self._cache.fork())
        fork._draft_prompt, fork._swaps = self._draft_prompt, self._swaps
        return fork

    def export(self) -> Arrays:
        arrays = self._cache.export()
        return {**arrays, "swaps": mx.array(self._swaps)} if arrays and self._swaps else arrays

    def load(self, arrays: Arrays) -> None:
        self._swaps = [(int(start), int(end), int(rows)) for start, end, rows in arrays.get("swaps", ())]
        self._cache.load({name: array for name, array in arrays.items() if name != "swaps"})

    def _own_context(self, context: Context) -> Context:
        """The context in this model's own rows. The cache has been rewound to what it shares with the last one."""
        if not context.prompt.embedded:
            self._swaps = []
            return context
        if self._draft_prompt is None or self._draft_prompt.source is not context.prompt:
            self._draft_prompt = DraftPrompt(context.prompt, self._cache.model.vision)
        self._swaps = self._draft_prompt.swaps
        return self._draft_prompt.of(context)


def _draft_batched(caches: Sequence[DraftCache], contexts: Sequence[Context], drafts: Sequence[DraftWriter]) -> None:
    """Each pass serves all the sequences that still want a token. The tokens stay on the device."""
    unread = {index: mx.array(list(contexts[index].tokens[cache.end :])) for index, cache in enumerate(caches)}
    is_first = True
    while unread:
        batch = [caches[index].rows(tokens, contexts[index].prompt, 1) for index, tokens in unread.items()]
        logits = caches[0].model.runner.run(batch).logits
        assert logits is not None
        if is_first:
            for cache in caches:
                cache.commit()
        rows = logits.split(len(batch)) if len(batch) > 1 else [logits]
        drawn = {index: drafts[index].draw(row) for index, row in zip(unread, rows, strict=True)}
        unread, is_first = {index: token for index, token in drawn.items() if drafts[index].room}, False


def _native_rules(cache: DraftCache, context: Context, draft: DraftWriter) -> DraftRules | None:
    """None unless the whole draft can be left to the native loop."""
    is_plain = context.prompt.positions(cache.end, cache.end + 1) is None
    if is_plain and draft.room and isinstance(cache.model.runner, FusedRunner) and isinstance(draft, NativeWriter):
        return draft.rules()
    return None


def _draft_with_hints(cache: DraftCache, context: Context, draft: DraftWriter) -> None:
    """The Python form of `FusedRunner.draft`, for rules that the native loop cannot apply."""
    tokens = list(context.tokens)
    while draft.room:
        hint = hint_after(tokens, draft.room - 1)
        rows = cache.rows(mx.array(tokens[cache.end :] + hint), context.prompt, 1 + len(hint))
        logits = cache.model.runner.run([rows]).logits
        assert logits is not None
        if len(tokens) == len(context.tokens):
            cache.commit(less=len(hint))
        for row, hinted in enumerate([*hint, None]):
            tokens.append(int(draft.draw(logits[row : row + 1])))
            if tokens[-1] != hinted or not draft.room:
                break
        cache.trim(len(tokens) - 1)


def _shared_rows(own: Context, other: Context) -> int:
    if own.scope != other.scope:
        return 0
    shared = min(shared_length(own.tokens, other.tokens), len(own.tokens) - 1)
    if own.prompt.embedded or other.prompt.embedded:
        return min(shared, own.prompt.resumable(shared_length(own.prompt.content, other.prompt.content)))
    return shared
