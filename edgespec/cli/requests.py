"""`generate --input`: a file of requests, and a result for each."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from edgespec import limits
from edgespec.chat.formats.importing import after_gap
from edgespec.chat.formats.readers import read_conversation
from edgespec.chat.formats.readers.turns import MALFORMED, Skipped
from edgespec.chat.formats.text_files import read_text
from edgespec.chat.items import read_item
from edgespec.chat.messages import Message
from edgespec.cli import terminal
from edgespec.cli.prompts import standard_input
from edgespec.errors import EdgespecError, InputError
from edgespec.session.grammars import check_answer_grammar, whole_if_possible
from edgespec.session.settings import Settings

if TYPE_CHECKING:
    from edgespec import Session

Json = dict[str, Any]
Requests = list[tuple[int, Json]]  # each with the line on which it begins

_NO_EFFECT = ("stream", "stream_options", "user", "metadata", "store", "service_tier")  # OpenAI's, on the answer


def read_requests(path: Path, settings: Json, shared: Json, *, raw: bool) -> Requests:
    """The requests of a file, over `shared`, all checked before any is answered."""
    name = "standard input" if str(path) == "-" else str(path)
    text = standard_input(limits.IMPORT_BYTES) if name != str(path) else read_text(path, limit=limits.IMPORT_BYTES)
    requests, defaults = [], Settings(**settings)
    try:
        for line, value in _values(text):
            try:
                requests.append((line, _checked(_translated(value, raw), defaults, shared, raw)))
            except InputError as error:
                raise InputError(f"Line {line} of {name}: {error}") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"Line {error.lineno} of {name}: It is not JSON ({error.msg}, column {error.colno}). "
            "Give one object on each line, or one array of them."
        ) from None
    if not requests:
        raise InputError(f'There is no request in {name}. Give one on each line, such as {{"prompt": "Hello"}}.')
    return requests


def answer_all(session: "Session", requests: Requests, **options: Any) -> None:
    """Print one result for each request, in order. One that fails gets an object with its line and the error."""
    start, tokens, drafted, accepted = time.perf_counter(), 0, 0, 0
    failures: list[tuple[int, EdgespecError]] = []
    results = session.generate([request for _, request in requests], return_errors=True, **options)
    for done, ((line, request), result) in enumerate(zip(requests, results, strict=True), 1):
        if isinstance(result, EdgespecError):
            failures.append((line, result))
            named = {"id": request["id"]} if "id" in request else {}
            terminal.write_json({"line": line, "error": str(result)} | named)
        else:
            terminal.write_json(result.to_dict())
            tokens += result.stats.generated_tokens
            drafted += result.stats.drafted
            accepted += result.stats.accepted
        terminal.status(f"Answered {done:,} of {len(requests):,}")
    if failures:
        line, error = failures[0]
        others = f" So did {len(failures) - 1:,} more; see their results." if len(failures) > 1 else ""
        raise type(error)(f"Line {line} failed: {error}{others}")
    rate = tokens / (time.perf_counter() - start)
    acceptance = f" | acceptance {accepted / drafted:.0%}" if drafted else ""
    terminal.remark(
        f"{len(requests):,} replies | {tokens:,} tokens at {rate:.1f} tokens/s in all{acceptance}", dim=True
    )


def _values(text: str) -> Iterator[tuple[int, object]]:
    """Each value of JSON Lines, or each item of one array, with the line on which it begins."""
    decoder = json.JSONDecoder(strict=False, parse_float=whole_if_possible)  # a data frame writes 5 as 5.0
    place, line, counted = after_gap(text, 0), 1, 0
    in_array = text.startswith("[", place)
    if in_array:
        place = after_gap(text, place + 1)
    while place < len(text) and not (in_array and text[place] == "]"):
        line, counted = line + text.count("\n", counted, place), place
        try:
            value, end = decoder.raw_decode(text, place)
        except json.JSONDecodeError as error:
            if in_array or not text[place:].partition("\n")[0].strip("{ \t"):
                raise
            # A line that was cut short fails only on a later one.
            line_end = place + len(text[place:].partition("\n")[0])
            raise json.JSONDecodeError(error.msg, text, min(error.pos, line_end)) from None
        except (ValueError, RecursionError):
            raise json.JSONDecodeError("too large", text, place) from None
        yield line, value
        place = after_gap(text, end)
        if in_array and text.startswith(",", place):
            place = after_gap(text, place + 1)
    if in_array and (place == len(text) or after_gap(text, place + 1) < len(text)):
        raise json.JSONDecodeError("the array must be closed, and be the whole file", text, place)


def _translated(value: object, raw: bool) -> Json:
    """A request in edgespec's own words, from one that may be in OpenAI's or a line of its Batch API."""
    request = _present(value)
    if "body" in request:
        url = str(request.get("url", "/chat/completions"))
        if not url.endswith("/chat/completions") and not (raw and url.endswith("/completions")):
            raise InputError(f"Its url must be /v1/chat/completions, or with --raw /v1/completions, not {url}.")
        request = _present({"id": request.get("custom_id")}) | _present(request["body"])
    for theirs, ours in (("custom_id", "id"), ("max_completion_tokens", "max_tokens")):
        if theirs in request:
            request[ours] = request.pop(theirs)
    if isinstance(request.get("logprobs"), bool):
        best = request.pop("top_logprobs", 0)
        request["logprobs"] = best if request["logprobs"] else None
    if "reasoning_effort" in request:
        request = _effort_settings(request.pop("reasoning_effort")) | request
    if request.pop("n", 1) != 1:
        raise InputError('"n" must be 1. For more answers, repeat the line with other seeds.')
    return {name: it for name, it in request.items() if name not in _NO_EFFECT}


def _effort_settings(effort: Any) -> Json:
    from edgespec.server.dialects.reading import Effort, effort_settings

    if effort not in get_args(Effort):
        raise InputError(f"reasoning_effort must be one of {', '.join(get_args(Effort))}, not {effort!r}.")
    return _present(effort_settings(effort))


def _present(value: object) -> Json:
    return {name: it for name, it in value.items() if it is not None} if isinstance(value, dict) else {}


def _checked(request: Json, defaults: Settings, shared: Json, raw: bool) -> Json:
    if ("prompt" in request) == ("messages" in request):
        raise InputError('It must be an object with either "prompt" or "messages".')
    request = shared | request
    if "messages" in request:
        request["messages"] = _messages(request["messages"])
    elif not (isinstance(request["prompt"], str) and request["prompt"].strip()):
        raise InputError('"prompt" must be text, and not empty.')
    settings = read_item(request, defaults, raw=raw).settings
    if (settings.schema, settings.regex) != (defaults.schema, defaults.regex):
        check_answer_grammar(settings)
    return request


def _messages(value: object) -> list[Message]:
    """Messages in any spelling that an import takes, as long as none of their content would be left out."""
    skipped = Skipped()
    try:
        conversation = read_conversation({"messages": value}, skipped)
    except MALFORMED:
        raise InputError('"messages" must be a list of objects with "role" and "content".') from None
    if skipped.total():
        raise InputError(
            f'"messages" must be text from system, user, assistant or tool, with any pictures as data URLs, '
            f"but it has {' and '.join(+skipped)}."
        )
    if not conversation.messages:
        raise InputError('"messages" has no message to answer.')
    system = [Message("system", conversation.system)] if conversation.system else []
    return [*system, *conversation.messages]
