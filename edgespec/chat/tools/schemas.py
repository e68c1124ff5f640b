"""A tool's JSON Schema in the plain form that templates, the reader and the grammar work from.

Where a schema says more than that form can, the form allows more values, and never fewer.
"""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from edgespec.notices import notice_once

Schema = dict[str, Any]

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_DEFINITIONS = ("$defs", "definitions")
_DEEPEST = 32  # schemas within schemas
_MOST_INLINED = 1_000  # references, since a few that refer to each other can stand for billions
_MOST_BRANCHES = 4096
# Keywords, and the type of value that each must have for this module to rely on it.
_SHAPES: dict[str, Any] = {
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("required", "enum", "anyOf", "oneOf", "allOf", "prefixItems"), list),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), int),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), int | float),
    **dict.fromkeys(("description", "pattern", "format", "$ref"), str),
    "type": str | list,
}


def resolved(schema: Schema) -> Schema:
    """With each `$ref` and `allOf` written out in its place. The result is shared, so it must not be changed.

    A reference to a schema that it is itself part of stays, and so do the definitions that it needs.
    """
    return _resolved(json.dumps(schema))


@lru_cache(maxsize=1024)
def _resolved(text: str) -> Schema:
    root = json.loads(text)
    resolver = _Resolver(root)
    result = resolver.resolve(root, ("#",), 0)
    return result | {key: root[key] for key in _DEFINITIONS if key in root and resolver.kept_reference}


class _Resolver:
    def __init__(self, root: Schema) -> None:
        self._root, self._inlined = root, 0
        self.kept_reference = False

    def resolve(self, given: Any, within: tuple[str, ...], depth: int) -> Schema:
        """`within` holds the references that led here."""
        if not isinstance(given, dict) or depth > _DEEPEST:
            return {}
        schema = {key: value for key, value in given.items() if key not in _DEFINITIONS and _is_sound(key, value)}
        if isinstance(schema.get("items"), list):  # before draft 2020
            schema["prefixItems"] = schema.pop("items")
        schema = with_parts(schema, lambda part: self.resolve(part, within, depth + 1))
        if "$ref" in schema:
            schema = self._followed(schema, within, depth)
        for part in schema.pop("allOf", ()):
            schema = merged(part, schema)
        return schema

    def _followed(self, schema: Schema, within: tuple[str, ...], depth: int) -> Schema:
        reference = schema["$ref"]
        target = self._target(reference)
        if target is None:
            notice_once(
                f"A tool's schema refers to {reference[:100]!r}, which is not in it, so any value is taken there."
            )
        if target is None or reference in within or self._inlined >= _MOST_INLINED:
            self.kept_reference = True
            return schema | ({"type": target["type"]} if target and _is_sound("type", target.get("type")) else {})
        self._inlined += 1
        del schema["$ref"]
        return merged(self.resolve(target, (*within, reference), depth + 1), schema)

    def _target(self, reference: str) -> Schema | None:
        """Only a place in this same schema is looked for."""
        start, *steps = unquote(reference).split("/")
        place: Any = self._root if start == "#" else None
        for step in steps:
            children = {str(index): item for index, item in enumerate(place)} if isinstance(place, list) else place
            place = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, dict) else None
        return place if isinstance(place, dict) else None


def _is_sound(keyword: str, value: object) -> bool:
    return keyword not in _SHAPES or (isinstance(value, _SHAPES[keyword]) and not isinstance(value, bool))


def with_parts(schema: Schema, change: Callable[[Any], Schema]) -> Schema:
    """A copy in which `change` has been applied to each schema that is directly inside this one."""
    changed = dict(schema)
    for key, value in schema.items():
        if key in ("properties", "patternProperties"):
            changed[key] = {name: change(part) for name, part in value.items()}
        elif key in ("anyOf", "oneOf", "allOf", "prefixItems"):
            changed[key] = [change(part) for part in value]
        elif key == "items" or (key == "additionalProperties" and isinstance(value, dict)):
            changed[key] = change(value)
    return changed


def closed(schema: Schema) -> Schema:
    """A resolved schema in which each object that lists its properties has no others, unless it says that it may."""
    schema = with_parts(schema, closed)
    return {"additionalProperties": False} | schema if schema.get("properties") else schema


def merged(first: Schema, second: Schema) -> Schema:
    """One schema for the values that fit both. Where both have a keyword, the second's counts."""
    both = first | second
    if "properties" in first and "properties" in second:
        names = first["properties"] | second["properties"]
        both["properties"] = {
            name: merged(first["properties"].get(name, {}), second["properties"].get(name, {})) for name in names
        }
    if "required" in first and "required" in second:
        both["required"] = first["required"] + [key for key in second["required"] if key not in first["required"]]
    return both


def branches(schema: Schema) -> list[Schema]:
    """The alternatives that a resolved schema allows. Each has one `type`, or none if it allows any value."""
    found: list[Schema] = []
    waiting = [schema]
    while waiting:
        if len(found) + len(waiting) > _MOST_BRANCHES:
            return [{}]
        rest = dict(waiting.pop(0))
        if options := rest.pop("anyOf", None) or rest.pop("oneOf", None):
            waiting[:0] = [merged(rest, option) for option in options]
        else:
            found += _by_type(rest)
    return found


def _by_type(schema: Schema) -> list[Schema]:
    nulls: list[Schema] = [{"type": "null"}] if schema.get("nullable") is True else []  # OpenAPI's word
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        kinds: dict[str, list[Any]] = {}
        for value in values:
            kinds.setdefault(type_of(value), []).append(value)
        return [schema | {"type": kind, "enum": each} for kind, each in kinds.items()] + nulls
    schema = {key: value for key, value in schema.items() if key != "enum"}
    given = schema.get("type", "object" if "properties" in schema else "array" if "items" in schema else [])
    names = [str(name).lower() for name in (given if isinstance(given, list) else [given])]  # Google writes STRING
    if not names or not all(name in TYPES for name in names):
        return [{}]
    return [schema | {"type": name} for name in names] + nulls


def type_of(value: object) -> str:
    """JSON Schema's name for the type of a value."""
    names = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
    return names.get(type(value), "null")


class Members:
    """What an object may hold, in any of some branches: the keys that have a schema, and whether others may come."""

    def __init__(self, objects: list[Schema]) -> None:
        options: dict[str, list[Schema]] = {}
        for schema in objects:
            for key, part in schema.get("properties", {}).items():
                options.setdefault(key, []).append(part)
        others = [other for schema in objects if (other := _other_members(schema)) is not None]
        self.others: Schema | None = _any_of(others) if others else None
        demands = [[key for key in schema.get("required", ()) if isinstance(key, str)] for schema in objects]
        self.required = [key for key in dict.fromkeys(demands[0]) if all(key in each for each in demands)]
        # Those that are required come first.
        self.named = dict.fromkeys(self.required, self.others or {}) | {
            key: _any_of(parts) for key, parts in options.items()
        }

    @staticmethod
    def of_tool(parameters: Schema) -> "Members":
        """The arguments of a tool, whatever alternatives its resolved schema has."""
        objects = [branch for branch in branches(parameters) if branch.get("type") == "object"]
        return Members(objects or [{}])

    def schema_of(self, key: str) -> Schema:
        return self.named.get(key, self.others or {})


def _other_members(schema: Schema) -> Schema | None:
    """The schema for a key that has none of its own, or None if there may be no such key."""
    additional = schema.get("additionalProperties", True)
    options = [*schema.get("patternProperties", {}).values()]
    if additional is not False:
        options.append(additional if isinstance(additional, dict) else {})
    return _any_of(options) if options else None


def _any_of(options: list[Schema]) -> Schema:
    return options[0] if len(options) == 1 else {"anyOf": options}
