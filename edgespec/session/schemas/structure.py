"""Where a JSON Schema holds other schemas, and which of its references lead to one."""

from collections.abc import Callable, Iterator
from typing import Any

Schema = dict[str, Any]

_MAPS = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_DATA = {"const", "enum", "default", "examples", "dependentRequired", "$vocabulary", "x-guidance"}


def with_subschemas(schema: Schema, change: Callable[[Schema], Any]) -> Schema:
    """A copy in which each schema directly inside this one is changed.

    An object under an unknown keyword counts as a schema, since a reference may lead into it, as in OpenAPI.
    """

    def changed(value: Any) -> Any:
        return change(value) if isinstance(value, dict) else value

    result: Schema = {}
    for keyword, value in schema.items():
        if keyword in _MAPS and isinstance(value, dict):
            result[keyword] = {name: changed(each) for name, each in value.items()}
        elif keyword in _LISTS and isinstance(value, list):
            result[keyword] = [changed(each) for each in value]
        else:
            result[keyword] = value if keyword in _DATA else changed(value)
    return result


def all_schemas(root: Schema) -> Iterator[Schema]:
    """The schema and all that are inside it, at any depth."""
    waiting = [root]
    while waiting:
        schema = waiting.pop()
        yield schema
        with_subschemas(schema, waiting.append)


def with_loose_references(root: Schema) -> list[Schema]:
    """The schemas whose `$ref` leads to no schema of this document. Nothing is ever fetched."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    schemas = list(all_schemas(root))
    own = {id(schema) for schema in schemas}

    def leads_to_schema(reference: Any) -> bool:
        try:
            target = Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(reference).contents
        except (Unresolvable, AttributeError, TypeError, ValueError):  # `referencing` trusts a schema's form
            return False
        return isinstance(target, bool) or id(target) in own

    return [schema for schema in schemas if "$ref" in schema and not leads_to_schema(schema["$ref"])]
