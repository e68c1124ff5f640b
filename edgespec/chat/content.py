"""A message's content as text and pictures, from the parts that OpenAI's and Anthropic's APIs list."""

import base64
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from edgespec.chat.attachments import Attachment
from edgespec.chat.documents.kinds import suffix_for
from edgespec.chat.read_files import read_once
from edgespec.errors import InputError
from edgespec.notices import notice_once
from edgespec.pictures import Picture, data_in_url

Part = str | Picture

PICTURE, FILE, OTHER_PART, CALL = "a picture", "a file", "a part", "a tool call"
PICTURE_TYPES = ("image_url", "input_image", "image", "computer_screenshot")

_FILE_TYPES = ("file", "input_file", "document")
_URL_FIELDS = ("url", "image_url", "image")
_DATA_TYPES = ("_result", "_error", "browser_state", "logs")  # the endings of types whose fields are read as JSON
_BLOB = re.compile(r"(?<![\w+/])[\w+/]{2000}", re.ASCII)  # base64, which would only fill the context


class UnreadableError(InputError):
    """Something in a message that no model can be given. `what` is in edgespec's words, and never the client's."""

    def __init__(self, what: str, cause: str, place: str) -> None:
        super().__init__(f"{place}: {cause}")
        self.what, self.cause, self.place = what, cause, place


OnUnreadable = Callable[[UnreadableError], str]  # gives the text that takes its place, or raises


def leave_out(error: UnreadableError) -> str:
    """The line that a model reads in place of what could not be read."""
    notice_once(f"A request holds {error.what} that cannot be read, so the model is told that it was left out.")
    reason = error.cause.partition(". ")[0].rstrip(".")
    return f"[{error.what.capitalize()} was left out. {reason}.]"


def refuse(error: UnreadableError) -> str:
    """For a message that cannot be answered without all of its parts."""
    raise error


def parts_of(content: object, place: str, on_unreadable: OnUnreadable) -> Iterator[Part]:
    """`content` is text, one part or a list of parts. `place` names it in errors."""
    if isinstance(content, list | tuple):
        for index, part in enumerate(content):
            yield from parts_of(part, f"{place}[{index}]", on_unreadable)
    elif isinstance(content, Mapping):
        yield from _part(content, place, on_unreadable)
    elif content is not None:
        yield content if isinstance(content, str | Picture) else as_json(content)


def text_in(value: Mapping[str, Any], *keys: str) -> str:
    """The first of these fields that is text and is not empty."""
    return next((value[key] for key in keys if isinstance(value.get(key), str) and value[key]), "")


def as_json(value: object) -> str:
    """As a model would write it."""
    return json.dumps(value, ensure_ascii=False, default=str)


def _part(part: Mapping[str, Any], place: str, on_unreadable: OnUnreadable) -> Iterator[Part]:
    kind = text_in(part, "type") or ("image_url" if part.get("image_url") else "")
    source = nested(part, "source", "file", "image_url")
    if kind in _FILE_TYPES and (context := text_in(part, "context")):
        yield context
    if kind in _FILE_TYPES and "content" in source:
        yield from parts_of([part.get("title"), source["content"]], f"{place}.source", on_unreadable)
    elif kind in PICTURE_TYPES or kind in _FILE_TYPES:
        what = PICTURE if kind in PICTURE_TYPES else FILE
        try:
            yield _picture(source) if what == PICTURE else _file(source, text_in(part, "title", "filename"))
        except InputError as error:
            field = next((key for key in ("source", "file", "image_url", "file_data") if key in part), "type")
            yield on_unreadable(UnreadableError(what, str(error), f"{place}.{field}"))
    elif kind.endswith(_DATA_TYPES):
        hidden = ("type", "content", "encrypted_content", "encrypted_stdout", "citations", "cache_control")
        fields = {name: value for name, value in part.items() if name not in hidden and value is not None}
        yield from parts_of([fields or None, part.get("content")], f"{place}.content", on_unreadable)
    elif isinstance(text := part.get("text", part.get("refusal")), str) and (kind or len(part) == 1):
        yield text
    elif kind == "tool_reference":
        yield text_in(part, "tool_name")
    elif not kind and not _BLOB.search(written := as_json(part)):  # a tool's result that was not made text
        yield written
    else:
        cause = f"A part of the type {kind[:40]!r} holds no text, picture or file. Send one of those."
        yield on_unreadable(UnreadableError(OTHER_PART, cause, place))


def nested(part: Mapping[str, Any], *keys: str) -> Mapping[str, Any]:
    """Some APIs keep a part's fields in an object of their own."""
    return next((part[key] for key in keys if isinstance(part.get(key), Mapping)), part)


def _picture(source: Mapping[str, Any]) -> Picture:
    encoded = text_in(source, "data", "base64")
    return _checked_picture(data_in_url(f"data:;base64,{encoded}" if encoded else text_in(source, *_URL_FIELDS)))


def _checked_picture(data: bytes) -> Picture:
    read_once("picture", data, lambda: Picture.read(data).media_type)
    return Picture(data)


def _file(source: Mapping[str, Any], title: str) -> Part:
    name = " ".join((title or text_in(source, "filename")).split()) or "document"
    given = text_in(source, "file_data", "data", "base64")
    if source.get("type") == "text":
        return Attachment.join("", [Attachment(name, given)])
    if not given and not (given := text_in(source, "file_url", "url")).startswith("data:"):
        raise InputError("The file is not in the request, and edgespec fetches nothing. Send its data as base64.")
    head, _, encoded = given.partition(",") if given.startswith("data:") else (";base64", "", given)
    try:
        is_base64 = head.endswith(";base64")
        data = base64.b64decode("".join(encoded.split()), validate=True) if is_base64 else unquote_to_bytes(encoded)
    except ValueError:
        raise InputError("The file's data is not valid base64.") from None
    media_type = text_in(source, "media_type", "mime_type") or head.removeprefix("data:")
    if media_type.startswith("image/") and not media_type.startswith("image/svg"):
        return _checked_picture(data)
    kind = f"The attached {suffix_for(name, media_type) or 'file'}"  # a client's own name for it stays out of the log
    text = read_once(kind, data, lambda: Attachment.from_bytes(kind, data).text)
    return Attachment.join("", [Attachment(name, text)])
