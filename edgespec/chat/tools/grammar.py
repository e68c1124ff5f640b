"""The grammar, in llguidance's Lark, that holds an answer to its `tool_choice` and a call to its tool's schema."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile

from edgespec.chat.messages import Tool
from edgespec.chat.template.traits import ARGUMENTS, NAME, Traits
from edgespec.chat.tools.definitions import ToolChoice
from edgespec.chat.tools.formats import CHANNEL
from edgespec.models.tokenizer import Tokenizer
from edgespec.notices import notice
from edgespec.session.grammars import JSON_WHITESPACE, answer_rule, json_rule, problem_cause
from edgespec.session.settings import Settings

_ARGUMENTS = re.compile(r"\s*".join(map(re.escape, json.dumps(ARGUMENTS).split())))
# Parts of a sample call that differ from one call to the next.
_VARYING = (r"\bcall0000\d\b", r'(?<=[:"])\d(?=["<])')
_JSON_TOKEN = re.compile(r'"[^"]*"|\s+|.')
_OPEN_TAG = re.compile(r"<[^<>]*\Z")
_ID, _NUMBER = "/[a-zA-Z0-9]{9}/", "/[0-9]{1,4}/"
_JSON_OPTIONS = {"lenient": True, "coerce_one_of": True, **JSON_WHITESPACE}
_OPEN_KEYWORDS = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}
_PYTHON_TAG = "<|python_tag|>"  # which Llama may put before a call
_COMMON = ["ANY: /(?s:.*)/", r"GAP: /[ \n]{1,4}/"]


def call_grammar(
    tokenizer: Tokenizer, traits: Traits, tools: Sequence[Tool], choice: ToolChoice, settings: Settings
) -> str | None:
    """None if there is nothing to enforce. A reply without calls is held to any schema or regex of the settings."""
    answer = answer_rule(settings) if tools else None
    if not tools or (choice.mode == "none" and answer):
        return None
    writer = _Writer(
        tokenizer, traits, [tool for tool in tools if choice.name in (None, tool["function"]["name"])], bool(answer)
    )
    if choice.mode == "none":
        rules = writer.no_calls()
    elif traits.tools.format is CHANNEL:
        rules = writer.channels(choice, answer)
    elif choice.mode == "required" or answer:
        other = f" | {answer}" if answer and choice.mode == "auto" else ""
        rules = [f"start: GAP? (calls{other})", *writer.calls(choice.several)]
    elif writer.is_json:
        rules = writer.text_and_calls()
    else:
        return None
    return "\n".join([*rules, *_COMMON])


class _Writer:
    def __init__(self, tokenizer: Tokenizer, traits: Traits, tools: Sequence[Tool], has_answer: bool) -> None:
        self._tokenizer, self._tools = tokenizer, tools
        self._style, self._format = traits.tools, traits.tools.format
        self._beside_json = has_answer and self._format.leading
        self.is_json = bool(_ARGUMENTS.search(self._style.sample))
        self._before, _, rest = self._style.sample.partition(NAME)
        # What any call has after its name and at its end, whatever its arguments.
        bare = self._style.bare_sample.partition(NAME)[2]
        self._between = _ARGUMENTS.split(rest)[0] if self.is_json else _OPEN_TAG.sub("", _common_start(rest, bare))
        self._ending = _common_start(rest[::-1], bare[len(self._between) :][::-1])[::-1]
        self._rest, self._thinking = rest, traits.syntax.thinking or ()
        # llguidance gives a token to one rule only, so free text cannot be followed by several added tokens.
        closing = self._format.closing
        self._sees_closing = bool(closing) and (closing in tokenizer.added or "<[" not in self._literal(closing))

    def no_calls(self) -> list[str]:
        if self._format.leading:
            return ["start: TEXT", f"TEXT: ANY & ~(GAP? ({self._heads()}) ANY)"]
        return ["start: free", *self._free(self._format.opening or "to=functions.")]

    def calls(self, several: bool) -> list[str]:
        opening = "" if self._format.leading else self._literal(self._format.opening)
        again = f" (GAP? {opening} body)*" if several and self._sees_closing else ""
        return [f"calls: {opening} body{again} GAP?", *self._body(several)]

    def text_and_calls(self) -> list[str]:
        opening = self._format.opening
        if self._format.leading:
            other = f"TEXT: ANY & ~(({self._heads()}) ANY)"
            tag = f"{self._literal(_PYTHON_TAG)}?" if _PYTHON_TAG in self._tokenizer.added else ""
            return [f"start: {tag} (body | TEXT)", other, *self._body(several=False)]
        return [
            "start: (opened body)* free" if self._format.closing else "start: opened body | free",
            *self._up_to("opened", opening),
            *self._body(several=True),
        ]

    def channels(self, choice: ToolChoice, answer: str | None) -> list[str]:
        """gpt-oss names the tool before its channel or after it."""
        channel, message = self._literal("<|channel|>"), self._literal("<|message|>")
        calls = []
        for tool in self._tools:
            to = f" to=functions.{tool['function']['name']}"
            header = f"{self._literal(f'{to}<|channel|>commentary')} | {self._literal(f'<|channel|>commentary{to}')}"
            calls.append(f"({header}) kind? {message} {_schema(tool)}")
        aside = f'{channel} ("analysis" | "commentary") {message} ANY {self._literal("<|end|><|start|>assistant")}'
        final = f'{channel} "final" kind? {message} {answer or "ANY"}'
        return [
            "start: call" if choice.mode == "required" else f"start: ({aside})* (call | {final})",
            f"call: {' | '.join(calls)}",
            f'kind: " json" | " " {self._literal("<|constrain|>")} /[ ]?json/',
        ]

    def _body(self, several: bool) -> list[str]:
        """What follows the opening, with the closing."""
        closing = self._format.closing
        names = [tool["function"]["name"] for tool in self._tools]
        if not self.is_json:
            heads = " | ".join(self._literal(self._before + name + self._between) for name in names)
            return [
                f"body: ({heads}) {'closed' if self._sees_closing else 'free'}",
                *self._up_to("closed", closing, self._ending),
            ]
        pieces = _ARGUMENTS.split(self._rest)
        joiner = pieces[1].partition(NAME)[0] if len(pieces) > 2 and several else None

        def one_of(before: str) -> str:
            return " | ".join(
                f"{self._literal(before + name + self._between)} arguments_{number}"
                for number, name in enumerate(names)
            )

        more = "" if joiner is None else f"({one_of(joiner)})*"
        return [
            f"body: ({one_of(self._before)}) {more} {self._literal(pieces[-1] + closing)}",
            *(f"arguments_{number}: {_schema(tool)}" for number, tool in enumerate(self._tools)),
        ]

    def _heads(self) -> str:
        """How a call to each tool begins, in a format that is all ordinary text."""
        return " | ".join(json.dumps(self._before + tool["function"]["name"] + self._between) for tool in self._tools)

    def _up_to(self, rule: str, mark: str, ending: str = "") -> list[str]:
        """Free text, then `ending`, then a mark that a model may write as one token or spell out."""
        specials = self._specials(mark)
        lead = f"(TEXT? {specials})*" if specials else ""
        rules = [f"spelled[lazy]: ANY {json.dumps(ending + mark)}", *self._free(mark)]
        if self._literal(mark) == json.dumps(mark):
            return [f"{rule}: {lead} spelled", *rules]
        if not ending:
            return [f"{rule}: {lead} (spelled | TEXT? {self._literal(mark)})", *rules]
        return [
            f"{rule}: {lead} (spelled | LAST {self._literal(mark)})",
            f"LAST: TEXT & (ANY {json.dumps(ending)})",
            *rules,
        ]

    def _free(self, without: str) -> list[str]:
        specials = self._specials(without)
        lead = f"(TEXT? {specials})*" if specials else ""
        return [f"free: {lead} TEXT?", f"TEXT: /(?s:.+)/ & ~(ANY {json.dumps(without)} ANY)"]

    def _specials(self, without: str) -> str:
        """No pattern matches an added token, and free text may hold one, such as `<code>`."""
        table, ends = self._tokenizer.table, self._tokenizer.end_tokens
        marks = (text for text, special in self._tokenizer.added.items() if special or text.startswith("<"))
        ranges: list[list[int]] = []
        for token in sorted({table[text] for text in marks if text not in (without, *self._thinking)} - ends):
            if ranges and ranges[-1][1] == token - 1:
                ranges[-1][1] = token
            else:
                ranges.append([token, token])
        return f"<[{','.join(f'{first}-{last}' for first, last in ranges)}]>" if ranges else ""

    def _literal(self, text: str) -> str:
        """Added tokens go by their ids."""
        present = [mark for mark in self._tokenizer.added if mark in text and re.search(r"[<\[]", mark)]
        marks = [re.escape(mark) for mark in sorted(present, key=len, reverse=True)]
        parts = []
        for index, part in enumerate(re.split(f"({'|'.join([*marks, *_VARYING])})", text)):
            if index % 2 == 0:
                # Where a call and a schema's answer begin alike, the lexer must cut both in the same places.
                pieces = _JSON_TOKEN.findall(part) if self._beside_json else [part]
                parts += [json.dumps(piece) for piece in pieces if piece]
            elif part in present:
                parts.append(f"<[{self._tokenizer.table[part]}]>")
            else:
                parts.append(_ID if part.startswith("call") else _NUMBER)
        return " ".join(parts)


def _common_start(first: str, second: str) -> str:
    return "".join(one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _schema(tool: Tool) -> str:
    return _compiled(tool["function"]["name"], json.dumps(tool["function"]["parameters"]))


@lru_cache(maxsize=1024)
def _compiled(name: str, parameters: str) -> str:
    """A tool must stay usable even if its schema cannot be enforced."""
    from llguidance import LLMatcher

    schema = json.loads(parameters) | {"x-guidance": _JSON_OPTIONS}
    if not schema.keys() & _OPEN_KEYWORDS:
        schema["additionalProperties"] = False
    if problem := LLMatcher.validate_grammar(f"start: {json_rule(schema)}"):
        notice(f"The arguments of {name} are held only to being JSON: {problem_cause(problem)}")
        schema = {"type": "object", "x-guidance": _JSON_OPTIONS}
    return json_rule(schema)
