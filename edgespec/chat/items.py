"""A request as callers give it: text, or an object in the shape of OpenAI's chat API with any of the settings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from edgespec.chat.attachments import Files, read_attachments
from edgespec.chat.documents.text_files import check_unicode
from edgespec.chat.messages import Conversation, Message, ToolChoice
from edgespec.chat.openai_form import messages_from
from edgespec.chat.tools.definitions import definitions, take_choice
from edgespec.errors import InputError
from edgespec.pictures import Sources, read_pictures
from edgespec.session.settings import Settings

Item = str | Mapping[str, Any]

# Open models have no switch for verbosity, so it is asked for at the end of the system prompt.
_VERBOSITIES = {"low": "Keep your answers short.", "medium": "", "high": "Give full, detailed answers."}


@dataclass(frozen=True, kw_only=True)
class ParsedRequest:
    """Either a `raw_prompt`, or a `conversation` to answer."""

    raw_prompt: Any = None  # text or token ids
    conversation: Conversation | None = None
    begun: Message | None = None  # the start of the reply, if the caller gave one
    settings: Settings
    tool_choice: ToolChoice
    id: str | int | None
    model: str | None


def read_item(item: Item, settings: Settings, *, raw: bool = False, system: str | None = None) -> ParsedRequest:
    """Check all that can be checked without a model. The item's own settings and system prompt go over those given."""
    if not isinstance(item, str | Mapping):
        raise InputError(f"A request must be text, or an object with a prompt or messages, not {type(item).__name__}.")
    fields: dict[str, Any] = {"prompt": item} if isinstance(item, str) else dict(item)
    if ("prompt" in fields) == ("messages" in fields):
        raise InputError("A request must have either a prompt or messages.")
    messages = messages_from(fields.pop("messages")) if "messages" in fields else None
    prompt, id, own_system, model = (fields.pop(name, None) for name in ("prompt", "id", "system", "model"))
    if not isinstance(id, str | int | None):
        raise InputError(f"A request's id must be text or a whole number, not {id!r}.")
    if not (isinstance(own_system, str | None) and isinstance(model, str | None)):
        raise InputError("A request's system and model must be text.")
    if raw and (system is not None or own_system):
        raise InputError("A raw prompt has no system prompt. Leave one of them out.")
    verbosity = fields.pop("verbosity", None) or "medium"
    if not (isinstance(verbosity, str) and verbosity in _VERBOSITIES):
        raise InputError(f"verbosity must be one of {', '.join(_VERBOSITIES)}, not {verbosity!r}.")
    tools = definitions(fields.pop("tools", None) or ())
    choice = take_choice(fields, tools)
    if schema := _schema_of(fields.pop("response_format", None)):
        fields["schema"] = schema
    parsed = ParsedRequest(settings=settings.replace(**fields), tool_choice=choice, id=id, model=model)
    if raw and messages is None:
        if tools:
            raise InputError("A raw prompt has no tools. Leave one of them out.")
        if isinstance(prompt, str):
            check_unicode(prompt)
        return replace(parsed, raw_prompt=prompt)
    messages = [user_message(prompt)] if messages is None else messages
    if own_system is not None:
        messages.insert(0, Message("system", own_system))
    opening = []
    while len(messages) > 1 and messages[0].role == "system":
        opening.append(messages.pop(0).content)
    system = "\n\n".join(filter(None, opening)) if opening else system
    system = "\n".join(filter(None, [system, _VERBOSITIES[verbosity]]))
    # A reply that has called a tool cannot go on, so the model is told that the tool was not run.
    is_begun = messages and messages[-1].role == "assistant" and not messages[-1].tool_calls
    begun = messages.pop() if is_begun else None
    conversation = Conversation(messages=tuple(messages or [Message("user", "")]), system=system, tools=tools)
    return replace(parsed, conversation=conversation, begun=begun)


def user_message(text: str, images: Sources = (), files: Files = ()) -> Message:
    message = Message("user", text, images=read_pictures(images)).with_files(read_attachments(files))
    if not (message.files or text.strip() or message.images):
        raise InputError("The prompt is empty. Give some text to answer.")
    check_unicode(message.content)
    return message


def _schema_of(response_format: object) -> object:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": schema}} | {"schema": schema}:
            return schema or {"type": "object"}
        case {"type": "json_object"}:
            return {"type": "object"}
    raise InputError('response_format must have the type text or json_object, or json_schema with a "schema".')
