"""From a pydantic model to the JSON Schema that guides a reply, and from the reply back to an object."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from edgespec.errors import InputError, ParseError
from edgespec.session.schemas.structure import all_schemas

_NAMED_FAULTS = 3


class TypedSchema(dict[str, Any]):
    """A JSON Schema that remembers its pydantic type. It is stored and compared as the plain schema."""

    validate_json: Callable[[str], Any] | None = None  # None in a copy of its items, such as `asdict` makes

    @classmethod
    def of(cls, kind: Any) -> "TypedSchema":
        """`kind` is a model, or any other type that pydantic takes, such as a dataclass or a list of models."""
        from pydantic import PydanticUserError, TypeAdapter

        try:
            adapter = TypeAdapter(kind)
            schema = cls(adapter.json_schema())
        except PydanticUserError as error:
            cause = error.message.splitlines()[0].partition(". ")[0].rstrip(".")
            raise InputError(f"schema must be a type that JSON can hold, and pydantic says: {cause}.") from error
        for part in all_schemas(schema):
            if "properties" in part:  # pydantic would drop any other key, and small models invent them without end
                part.setdefault("additionalProperties", False)
        schema.validate_json = adapter.validate_json
        return schema


def parse(text: str, schema: Mapping[str, Any]) -> Any:
    """A whole answer as an instance of the schema's type, or if that has none as a JSON value."""
    if not (isinstance(schema, TypedSchema) and schema.validate_json):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ParseError(f"The reply cannot be read as JSON: {error}.") from error
    from pydantic import ValidationError

    try:
        return schema.validate_json(text)
    except ValidationError as error:
        faults = (": ".join(filter(None, [".".join(map(str, it["loc"])), it["msg"]])) for it in error.errors())
        named = "; ".join(list(faults)[:_NAMED_FAULTS])
        raise ParseError(
            f"The reply is not a valid {error.title} ({named}). Put that rule in the prompt, or ask again."
        ) from error
