"""Loosens a JSON Schema until llguidance takes it. llguidance is asked about each keyword, so no list is kept here."""

from collections.abc import Callable

from edgespec.session.schemas.patterns import without_assertions
from edgespec.session.schemas.structure import Schema, all_schemas, with_loose_references, with_subschemas

Compiles = Callable[[Schema], bool]

# A keyword on the right speaks of what the one on the left leaves over, so alone it would forbid more.
_LEFT_OVER = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}
# Of two keywords that cannot be had together, the one that says more about a value's shape is kept.
_SHAPE = ("type", "properties", "required", "prefixItems", "items", "enum", "const")
# Keywords that llguidance takes one schema at a time, but may refuse once it has merged several. Given up in turn.
_HARD_TO_MERGE = (
    ("minProperties", "maxProperties"),
    ("patternProperties",),
    ("pattern", "format", "multipleOf"),
    ("allOf",),
    ("$ref",),
    ("anyOf",),
)


def relaxed(schema: Schema, compiles: Compiles) -> Schema:
    """A schema that compiles, and allows every value that this one allows."""
    if compiles(schema):
        return schema
    result = _relaxed_throughout(schema, compiles)
    _drop_loose_references(result)
    if not compiles(result):
        for each in all_schemas(result):
            _isolate_reference(each)
        _drop_loose_references(result)
    for keywords in _HARD_TO_MERGE:
        if compiles(result):
            return result
        for each in all_schemas(result):
            _drop(each, *keywords)
        _drop_loose_references(result)
    bare = {"type": result["type"]} if "type" in result else {}
    return next((each for each in (result, bare) if compiles(each)), {})


def _relaxed_throughout(schema: Schema, compiles: Compiles) -> Schema:
    def inner_relaxed(inner: Schema) -> Schema | bool:
        is_never = inner.get("not") == {}  # as zod writes the absent half of an optional value
        return False if is_never else _relaxed_throughout(inner, compiles)

    result = with_subschemas(schema, inner_relaxed)
    if "oneOf" in result:  # its branches may overlap, if only because they have been loosened
        result.setdefault("anyOf", result.pop("oneOf"))
    if isinstance(result.get("pattern"), str):
        result["pattern"] = without_assertions(result["pattern"])
    own = with_subschemas(result, lambda inner: {})
    own.pop("$ref", None)
    if not compiles(own):
        kept: Schema = {}
        for keyword in sorted(own, key=lambda keyword: keyword not in _SHAPE):
            if compiles(kept | {keyword: own[keyword]}):
                kept[keyword] = own[keyword]
        _drop(result, *(own.keys() - kept.keys()))
    return result


def _drop(schema: Schema, *keywords: str) -> None:
    for keyword in schema.keys() & keywords:
        schema.pop(keyword, None)
        if keyword in _LEFT_OVER:
            schema.pop(_LEFT_OVER[keyword], None)


def _drop_loose_references(root: Schema) -> None:
    for schema in with_loose_references(root):
        del schema["$ref"]


def _isolate_reference(schema: Schema) -> None:
    """llguidance refuses a circular reference that has other keywords beside it."""
    if "$ref" in schema:
        _drop(schema, *(schema.keys() - {"$ref", "$id", "$anchor", "$defs", "definitions"}))
