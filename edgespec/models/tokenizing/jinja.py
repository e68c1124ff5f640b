"""Chat templates in Jinja's sandbox, with the tags, filters and variables that Transformers gives them."""

import datetime
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")


def render_chat(
    templates: Mapping[str, str], messages: list[dict[str, Any]], variables: Mapping[str, Any], date: datetime.date
) -> str:
    """The messages and the variables must be JSON values, since a template can call the methods of any other."""
    if not messages:
        raise TemplateError("it has no messages.")
    variables = {"tools": None, "documents": None, **variables}
    for key in ("tools", "documents"):
        if variables[key] is not None and not all(isinstance(item, dict) for item in variables[key]):
            raise TemplateError(f"{key} must be a list of objects.")
    name = "tool_use" if variables["tools"] is not None and "tool_use" in templates else "default"
    if name not in templates:
        raise TemplateError("the model has no default template.")
    return _compiled(templates[name]).render(variables, messages=[*map(_turn, messages)], strftime_now=date.strftime)


def _turn(message: dict[str, Any]) -> dict[str, Any]:
    """Templates cope with a missing field better than with a null one, and differ in where they look for thinking."""
    turn = {key: value for key, value in message.items() if value is not None}
    thinking = next((turn[key] for key in _THINKING_KEYS if key in turn), None)
    return turn if thinking is None else {"thinking": thinking} | turn | {"reasoning_content": thinking}


@lru_cache(16)
def _compiled(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _refuse, "dict": _Dict(), "namespace": _Namespace}
    return sandbox.from_string(source)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and writes them as they are."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_written"), [], [], body, lineno=line)

    def _written(self, caller: Any) -> str:
        return caller()


class _Dict:
    """Makes dictionaries. Through the class itself, `dict.update(message, …)` would get past the sandbox."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


class _Namespace(Namespace):
    """Refuses the names through which Python's own protocols would call into a template's values."""

    def __init__(self, /, *pairs: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}.")
        super().__setitem__(name, value)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
