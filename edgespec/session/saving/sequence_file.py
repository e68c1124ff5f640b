"""A sequence's state as the record and the sections of a state file. docs/state-format.md describes both."""

import json
import operator
import os
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from edgespec.drafters.protocol import Drafter
from edgespec.errors import MemoryLimitError, RankError, StateError
from edgespec.models.caches.features import Features
from edgespec.models.machine import usable_memory
from edgespec.models.memory import make_room
from edgespec.models.model import Model
from edgespec.models.protocols import Mark
from edgespec.notices import notice
from edgespec.pictures import Picture
from edgespec.session.caches import Caches
from edgespec.session.request import Request, check_ids
from edgespec.session.results import Logprobs
from edgespec.session.saving.picture_places import picture_places, with_pictures
from edgespec.session.saving.state_file import UNFIT, Section, StateFile, write_state
from edgespec.session.settings import Settings
from edgespec.session.state import SequenceState

_SAVED_MARKS = 3  # those of the latest turn


def save_state(
    path: str | os.PathLike[str], record: dict[str, Any], state: SequenceState | None, *, caches: bool
) -> None:
    if state is None:
        write_state(path, record, {})
        return
    request, tokenizer = state.request, state.model.tokenizer
    sequence: dict[str, Any] = {
        **state.model.origin,
        "kv_bits": state.model.kv_bits,
        "tokenizer": tokenizer.identity,
        "prompt": request.prompt.tokens,
        "reply": state.writer.tokens,
        "settings": request.settings.to_dict(),
    }
    if state.model.long_context:
        sequence["context"] = state.model.long_context
    if request.prompt.embedded:
        sequence["pictures"] = picture_places(request.prompt)
    if record["kind"] == "sequence":  # a chat has its messages
        sequence["text"] = tokenizer.decode(state.tokens)
        sequence["begun"] = request.begun
        sequence["logprobs"] = [(row.logprob, row.top) for row in state.reply.logprobs]
    try:
        sections = _sections(state) if caches and state.caches.length else {}
    except (MemoryLimitError, RankError) as error:  # of a split, whose caches must first be fetched
        notice(f"The text is saved without its cache. {error}")
        sections = {}
    write_state(path, record | {"sequence": sequence}, sections)


def load_state(
    file: StateFile, model: Model, drafters: Mapping[str, Drafter], pictures: Mapping[str, Picture], budget_bytes: int
) -> SequenceState | None:
    """A new state with the file's ids and as much of its caches as is sound. None if the ids are of no use here."""
    if "sequence" not in file.record:
        return None
    try:
        saved = file.record["sequence"]
        known = {name: value for name, value in {**saved["settings"]}.items() if name in vars(Settings())}
        settings, prompt, reply = Settings(**known), tuple(saved["prompt"]), saved["reply"]
        if file.record.get("kind") == "chat":  # only its caches are used; its next request comes from its messages
            settings = settings.replace(schema=None, regex=None)
        begun, rows = operator.index(saved.get("begun", 0)), saved.get("logprobs", [])
        logprobs = [_logprobs(token, *row) for token, row in zip(reply, rows, strict=False)]
        if saved["tokenizer"] != model.tokenizer.identity:
            _notice_rebuild(_made_with(saved, model) or "was made with another tokenizer")
            if "text" not in saved:
                return None
            prompt, reply, begun, logprobs = tuple(model.tokenizer.encode(saved["text"], start=True)), [], 0, []
        if not all(type(token) is int for token in (*prompt, *reply)):
            raise TypeError("a token id is not a whole number")
        if not 0 <= begun <= len(prompt):
            raise ValueError("the start of the reply is longer than the prompt")
        check_ids(tuple(reply), model)
        whole = with_pictures(prompt, saved.get("pictures", ()), pictures, model.vision, settings.image_tiles)
    except UNFIT as error:
        raise StateError(f"The token ids or settings in {file.path} cannot be used with this model: {error}") from None
    if whole is None:
        _notice_rebuild(_made_with(saved, model) or "does not fit the pictures as this model sees them")
        return None
    if (length := len(whole) + len(reply)) > model.context_length:
        raise StateError(f"{file.path} has {length:,} tokens, but the context holds {model.context_length:,}.")
    state = SequenceState(model, drafters, Request(prompt=whole, settings=settings, begun=begun))
    for token, its_logprobs in zip_longest(reply, logprobs):
        if not state.finished:
            state.append(token, its_logprobs)
    if saved["tokenizer"] == model.tokenizer.identity:
        if file.sections and not _make_room(file, state, budget_bytes):
            _notice_rebuild("does not fit in the memory that is free")
        elif _load_target(file, state):
            _load_extras(file, state)
    state.recorder.add_resumed(len(state.writer.tokens))
    state.recorder.add_cached(state.caches.length)
    return state


def drafter_sections(state: SequenceState, name: str) -> dict[str, Section]:
    """A drafter's own state, and the target's hidden states that it has yet to read."""
    caches, sections = state.caches, {}
    features, draft, info = caches.features[name], caches.drafts[name], {"drafter": caches.drafters[name].identity}
    if features.start < features.end:
        unread = max(1, draft.backlog(state.context(name)))  # it always needs the last row
        first = max(features.start, features.end - unread - 1)
        sections[f"features:{name}"] = Section(info | {"start": first}, {"rows": features.since(first)})
    if arrays := draft.export():
        sections[f"drafter:{name}"] = Section(info, arrays)
    return sections


def load_drafter_section(caches: Caches, name: str, key: str, section: Section) -> None:
    """Give the drafter of this name one of the `drafter_sections`."""
    if key.startswith("features:"):
        start, rows = operator.index(section.info["start"]), section.arrays["rows"]
        if start < 0 or not rows.size or rows.shape[1:] != (caches.feature_width(name),):
            raise ValueError("the hidden states do not fit the drafter")
        caches.features[name] = Features()
        caches.features[name].write(start, rows)
    else:
        loaded = caches.drafters[name].begin()
        loaded.load(section.arrays)
        caches.drafts[name] = loaded


def _logprobs(token: int, logprob: float, top: list[list[float]]) -> Logprobs:
    return Logprobs(token=token, logprob=float(logprob), top=tuple((int(id_), float(value)) for id_, value in top))


def _sections(state: SequenceState) -> dict[str, Section]:
    decoded = [(rows.start, rows.stop) for rows in state.decoded]
    info = {"weights": state.model.identity, "length": state.caches.length, "decoded": decoded}
    sections = {"target": Section(info, state.caches.target.export())}
    for mark in state.caches.marks[-_SAVED_MARKS:]:
        sections[f"mark:{mark.length}"] = Section({"length": mark.length}, mark.export())
    for name in state.caches.drafters:
        sections |= drafter_sections(state, name)
    return sections


def _make_room(file: StateFile, state: SequenceState, budget_bytes: int) -> bool:
    rows, split = len(state.tokens), state.model.split
    if sum(section.size for section in file.sections.values()) > usable_memory():  # as a sparse file can claim
        return False
    if split and not split.make_room_to_load(rows):
        return False
    return make_room(budget_bytes, lambda: state.caches.whole_bytes(rows))


def _load_target(file: StateFile, state: SequenceState) -> bool:
    reason = "is damaged" if file.damaged else "was left out"
    if "target" in file.sections:
        info = file.sections["target"].info
        reason = _made_with(file.record["sequence"], state.model) or "is from other weights or another back end"
        if info.get("weights") == state.model.identity:
            try:
                if not 0 < info["length"] < len(state.tokens):
                    raise ValueError("the cache is longer than the tokens")
                cache = state.model.runner.new_cache()
                cache.load(file.read("target"), info["length"])
                state.decoded = tuple(range(*rows) for rows in info["decoded"])
            except UNFIT:
                reason = "is damaged"
            else:
                state.caches.target = cache
                return True
    _notice_rebuild(reason)
    return False


def _made_with(saved: Mapping[str, Any], model: Model) -> str | None:
    """What was loaded differently when the file was saved, as far as it records that."""
    if saved.get("model") != model.name:
        return f"was made by {saved.get('model')}, not {model.name}"
    for field, label in (("bits", "bits"), ("kv_bits", "KV bits"), ("adapter", "adapter")):
        then, now = saved.get(field), getattr(model, field)
        if then != now:
            return f"was made with {label} {then or 'unset'}, not {now or 'unset'}"
    if saved.get("context") and not model.long_context:
        return f"was made with context {saved['context']}, and so with LongRoPE's long factors"
    if saved.get("control_vectors", []) != json.loads(json.dumps(model.control_vectors)):
        return "was made with other control vectors"
    return None


def _notice_rebuild(reason: str) -> None:
    """The file goes unnamed, since a library's is one that its user has never seen."""
    notice(f"The next reply will start later, as the text must be read again: its cache {reason}.")


def _load_extras(file: StateFile, state: SequenceState) -> None:
    """Load the marks, hidden states and drafters' states. They are optional, so a damaged one is skipped."""
    names = {drafter.identity: name for name, drafter in state.caches.drafters.items()}
    damaged = False
    for section, stored in file.sections.items():
        kind = section.partition(":")[0]
        try:
            if kind == "mark" and 0 <= stored.info["length"] <= state.caches.length:
                state.caches.add_marks([Mark(stored.info["length"], file.read(section))])
            elif kind in ("features", "drafter") and (name := names.get(stored.info["drafter"])):
                load_drafter_section(state.caches, name, section, Section(stored.info, file.read(section)))
        except UNFIT:
            damaged = True
    if damaged:
        notice("Part of the saved cache is damaged, and is rebuilt when it is needed.")
