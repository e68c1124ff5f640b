"""The parts of a request that only the loaded model can decide. All the rest is checked without one."""

from typing import TYPE_CHECKING

from edgespec.notices import notice_once
from edgespec.server.dialects.writing import Json
from edgespec.server.failures import unsupported

if TYPE_CHECKING:
    from edgespec.chat.session import Session

# The tokens before the prefix, the suffix and the middle, in models that were trained to fill a gap.
_GAP_MARKS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
)


def for_model(request: Json, session: "Session") -> Json:
    """One of `Body.requests`, ready to submit."""
    if request.get("prediction") and "ngram" not in session.drafters:
        notice_once("A request's prediction is not used, since it needs the n-gram drafter. See --draft.")
    if "suffix" not in request:
        return request
    for marks in _GAP_MARKS:
        if all(len(session.encode(mark)) == 1 for mark in marks):
            prompt = f"{marks[0]}{request['prompt']}{marks[1]}{request['suffix']}{marks[2]}"
            return without_suffix(request) | {"prompt": prompt}
    raise unsupported("suffix", "this model has no tokens for filling a gap.")


def without_suffix(request: Json) -> Json:
    """The fields of a request that the library knows."""
    return {name: value for name, value in request.items() if name != "suffix"}
