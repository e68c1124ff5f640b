"""A tool's definition in a form that one template renders whole.

Some templates print a schema as JSON. Others walk through it, pass over what they do not know, and fail on what they
do not expect. So the forms are tried in turn, from the most faithful to the plainest.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from edgespec import limits
from edgespec.chat.content import as_json
from edgespec.chat.messages import Tool
from edgespec.chat.template.traits import render_tool, traits_of
from edgespec.chat.tools.schemas import Schema, branches, resolved
from edgespec.models.tokenizer import Tokenizer
from edgespec.session.schemas.structure import all_schemas

_UNSAID = ("title", "$schema", "$id", "$comment", "x-guidance")  # they tell a model nothing
_KEYWORDS = ("type", "description", "properties", "required", "items", "enum", "nullable")
_WORD = re.compile("[A-Za-z0-9]+")
_known: WeakKeyDictionary[Tokenizer, dict[str, Tool]] = WeakKeyDictionary()  # an agent sends the same tools each turn


def shown_tools(tokenizer: Tokenizer, tools: Sequence[Tool]) -> list[Tool]:
    """The definitions as this tokenizer's template is given them."""
    known = _known.get(tokenizer, {})
    keys = [json.dumps(tool["function"]) for tool in tools]
    shown = [known.get(key) or _best_form(tokenizer, tool) for key, tool in zip(keys, tools, strict=True)]
    if len(known) > limits.TOOLS:
        known = {}
    _known[tokenizer] = known | dict(zip(keys, shown, strict=True))
    return shown


def _best_form(tokenizer: Tokenizer, tool: Tool) -> Tool:
    style, function = traits_of(tokenizer).tools, tool["function"]
    words = _words(resolved(function["parameters"]))
    for form in _forms(function, style.prints_json):
        if not style.variable:
            break
        labelled, labels = _labelled(form["parameters"])
        trial = tool | {"function": function | form | {"parameters": labelled}}
        prompt = render_tool(tokenizer, style.variable, trial).lower()
        if prompt and all(word in prompt for word in [*words, *labels]):
            break
    return tool | {"function": function | form}


def _labelled(schema: Schema) -> tuple[Schema, list[str]]:
    """A copy with a label on each property that is named like a keyword, since a template writes those words anyway."""
    copy: Schema = json.loads(json.dumps(schema))
    labels: list[str] = []
    for part in list(all_schemas(copy)):
        for key, inner in part["properties"].items() if isinstance(part.get("properties"), dict) else ():
            if key in _KEYWORDS and isinstance(inner, dict):
                labels.append(f"zq{len(labels)}label")
                inner["description"] = f"{inner.get('description', '')} {labels[-1]}"
    return copy, labels


def _forms(function: dict[str, Any], prints_json: bool) -> Iterator[dict[str, Any]]:
    schema = resolved(function["parameters"])
    if prints_json:
        yield {"parameters": schema}
    simple = _simplified(schema)
    description = " ".join(filter(None, [function["description"], simple.pop("description")]))
    yield {"description": description, "parameters": simple | {"type": "object"}}

    whole = "\n".join(filter(None, [function["description"], f"The JSON Schema of its parameters: {as_json(schema)}"]))
    flat = {key: _stub(part["type"]) for key, part in simple.get("properties", {}).items()}
    yield {
        "description": whole,
        "parameters": _stub("object") | {"properties": flat, "required": simple.get("required", [])},
    }


def _simplified(schema: Schema) -> Schema:
    """With one type, and only the keywords that every template knows. The description holds the others, as JSON."""
    options = branches(schema)
    not_null = [option for option in options if option.get("type") != "null"] or options
    if len(not_null) > 1 or "type" not in not_null[0]:
        simple, rest = _stub(not_null[0].get("type", "string")), dict(schema)
        rest |= {} if "type" in not_null[0] else {"type": "any"}
    else:
        rest = dict(not_null[0]) | ({"nullable": True} if len(options) > 1 else {})
        simple = _stub(rest.pop("type"))
        if simple["type"] == "object":
            simple["properties"] = {key: _simplified(part) for key, part in rest.pop("properties", {}).items()}
            simple["required"] = [key for key in rest.pop("required", ()) if isinstance(key, str)]
        elif simple["type"] == "array":
            simple["items"] = _simplified(rest.pop("items", {}))
        elif simple["type"] == "string" and "enum" in rest:
            simple["enum"] = rest.pop("enum")
    description = rest.pop("description", "")
    others = {key: value for key, value in rest.items() if key not in _UNSAID}
    return simple | {"description": " ".join(filter(None, [description, others and as_json(others)]))}


def _stub(kind: str) -> Schema:
    inside: dict[str, Schema] = {
        "object": {"properties": {}, "required": []},
        "array": {"items": {"type": "string", "description": ""}},
    }
    return {"type": kind, "description": "", **inside.get(kind, {})}


def _words(schema: Schema) -> set[str]:
    """What a prompt must hold, if it shows the whole schema: names, descriptions, choices and limits."""
    said: list[Any] = []
    for part in all_schemas(schema):
        said += list(part["properties"]) if isinstance(part.get("properties"), dict) else []
        said += part["enum"] if isinstance(part.get("enum"), list) else []
        said += [value for key, value in part.items() if key not in (*_UNSAID, "type")]
    texts = (str(each) for each in said if isinstance(each, str | int) and not isinstance(each, bool))
    return {word.lower() for text in texts for word in _WORD.findall(text)}
