"""Random tools and awkward calls, taken through a template, the grammar and the reader with no model.

The tests do this with small templates of their own, and `benchmarks/templates.py` with published ones.
"""

import json
import re
from types import SimpleNamespace

from llguidance import LLMatcher
from tokenizers import Tokenizer as Vocabulary, decoders, models, pre_tokenizers

from edgespec import Conversation, Message, Settings
from edgespec.chat.grammar.calls import call_grammar
from edgespec.chat.messages import ToolChoice
from edgespec.chat.template.config import prompt_config
from edgespec.chat.template.rendering import render
from edgespec.chat.template.turns import normalise
from edgespec.chat.tools.definitions import definitions
from edgespec.models.tokenizer import Tokenizer
from edgespec.session.grammars import vocabulary_of
from edgespec.session.output.parser import ReplyParser
from edgespec.session.output.tool_calls import tool_call

MARK = re.compile(r"<[|｜][^<>\s]{1,40}>|<[^<>\s]{1,40}[|｜]>|</?think>|</?tool_call>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")
NAMES = ["read", "read_file", "fs.write", "diary:list", "get-weather", "mcp__a__B2", "météo", "a/b", "7z"]
KEYS = ["path", "path_2", "text", "-n", "a b", "xml:lang", "größe", "$top", "x.y", "name", "arguments", "Id"]
TEXTS = [
    *("", " ", "\n", "\n\n", "    return 2\n", "\tx \r\n", "3.10", "90210", "007", "1" * 25, "null", "None", "true"),
    *("it's", 'a "b" c', "C:\\new\\u1", "\\", "naïve 日本語 🦉", "a & b < c", "`", "```json\n", "[1", "{x}", "a, b=1)"),
    *("<b>", "</parameter>", "<parameter>a</parameter>\n</job>", "</arg_value>", "</param>", "</function>", "]]>"),
    *("<tool_call>", "</tool_call>", "</think>", "<|im_end|>", "[TOOL_CALLS]", "<tool_call|>"),
]
NUMBERS = [0, -3, 25, 10**20, 0.5, -2.25, 1e-07, 1e22]

_FILTER = {
    "type": "object",
    "description": "Which wombats.",
    "properties": {
        "burrow": {"anyOf": [{"type": "integer", "maximum": 7041}, {"type": "null"}], "default": None},
        "diet": {"enum": [311, 322], "default": 311},
        "kin": {"type": "array", "items": {"$ref": "#/$defs/Filter"}},
        "either": {"oneOf": [{"type": "string", "enum": ["dusk"]}, {"properties": {"sleeper": {"type": "boolean"}}}]},
    },
}
_SEARCH = {"properties": {"filters": {"type": "array", "items": {"$ref": "#/$defs/Part"}}, "anything": {}}}
_PARTS = {
    "Part": {"allOf": [{"$ref": "#/$defs/Outer"}]},
    "Outer": {"properties": {"inner": _FILTER}},
    "Filter": _FILTER,
}
# Tools with a schema as pydantic and zod write them, and words that a prompt with the whole of it has.
NESTED = (
    definitions([{"name": "search", "description": "Finds them.", "parameters": _SEARCH | {"$defs": _PARTS}}]),
    ["filters", "anything", "inner", "wombats", "burrow", "7041", "diet", "322", "kin", "dusk", "sleeper"],
)

_ASK, _SAID = Message("user", "Is it wet?"), Message("assistant", "Hello there.")
_CALLED = Message("assistant", "Looking.", tool_calls=(tool_call("a", "search", "{}"), tool_call("b", "search", "{")))
_RESULT, _NOTE = Message("tool", "Sleet.", tool_call_id="a"), Message("system", "Be brief.")
ODD_CONVERSATIONS = {
    "a greeting first": [_SAID, _ASK],
    "no user": [_CALLED, _RESULT],
    "only a system message": [_NOTE],
    "a result with no call": [_RESULT],
    "a call with no result": [_ASK, _CALLED, _ASK],
    "roles repeated": [_ASK, _ASK, _SAID, _SAID, _NOTE, _NOTE],
    "a note between a call and its result": [_ASK, _CALLED, _NOTE, _RESULT],
    "empty messages": [Message("user", ""), Message("assistant", ""), Message("user", "")],
}


def tokenizer_for(template, folder):
    """A byte vocabulary, with the marks that the template writes as added tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = Vocabulary(models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    vocabulary.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary.decoder = decoders.ByteLevel()
    vocabulary.add_special_tokens(["<s>", "</s>", *sorted(set(MARK.findall(template)))])
    vocabulary.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    (folder / "config.json").write_text("{}")
    return Tokenizer(folder)


class Maker:
    """Makes a schema together with a value that fits it."""

    def __init__(self, rng):
        self._rng, self._definitions = rng, {}

    def tool(self, name):
        self._definitions = {}
        schema, arguments = self._object(0)
        schema |= {"$defs": self._definitions} if self._definitions else {}
        return {"name": name, "description": "Does it.", "parameters": schema}, arguments

    def _object(self, depth):
        rng = self._rng
        made = {key: self._value(depth + 1) for key in rng.sample(KEYS, rng.randint(0, 4))}
        given = rng.sample(list(made), rng.randint(min(1, len(made)), len(made)))
        schema = {"type": "object", "properties": {key: each for key, (each, _) in made.items()}}
        schema["required"] = [key for key in made if key in given and rng.random() < 0.6]
        pairs = [(key, made[key][1]) for key in given]
        if rng.random() < 0.5:
            schema["additionalProperties"] = False
        elif rng.random() < 0.6:
            pairs.insert(rng.randint(0, len(pairs)), ("extra", rng.choice([7, "3.10", "so", [1], False])))
        return schema, dict(pairs)

    def _value(self, depth):
        schema, value = self._plain(depth)
        wrapping = self._rng.randrange(7)
        if wrapping == 0:
            # Between tags, null and the text "null" look the same, and are read as the text.
            is_text = isinstance(value, str) and "enum" not in schema
            return {"anyOf": [schema, {"type": "null"}]}, value if is_text or self._rng.random() < 0.6 else None
        if wrapping == 1 and "enum" not in schema:
            return schema | {"type": [schema["type"], "null"]}, value
        if wrapping == 2:
            self._definitions[name := f"Part{len(self._definitions)}"] = schema
            return {"$ref": f"#/$defs/{name}"}, value
        return schema, value

    def _plain(self, depth):
        rng = self._rng
        kind = rng.choice(["text"] * 4 + ["number", "flag", "choice", "limited"] + ["list", "object"] * (depth < 3))
        if kind == "text":
            return {"type": "string"}, " ".join(rng.sample(TEXTS, 2)) if rng.random() < 0.4 else rng.choice(TEXTS)
        if kind == "number":
            number = rng.choice(NUMBERS)
            bounds = {"minimum": min(0, number)} if abs(number) < 100 and rng.random() < 0.5 else {}
            return {"type": "integer" if isinstance(number, int) else "number", **bounds}, number
        if kind == "flag":
            return {"type": "boolean"}, rng.random() < 0.5
        if kind == "choice":
            choices = rng.choice([["low", "lower", "né", "it's", "1"], [1, 10, 2.5]])
            return {"enum": choices, "default": choices[0]}, rng.choice(choices)
        if kind == "limited":
            return {"type": "string", **rng.choice([{"maxLength": 5}, {"pattern": "^[a-z]+-?[0-9]$"}])}, "ab-1"
        if kind == "object":
            return self._object(depth)
        schema, item = self._value(depth + 1)
        return {"type": "array", "items": schema}, [item] * rng.randint(0, 2)


class Family:
    """One template's way with calls."""

    def __init__(self, template, folder):
        self.tokenizer = tokenizer_for(template, folder)
        self.traits = self.config().traits
        self._vocabulary = vocabulary_of(self.tokenizer, self.tokenizer.size, marks_as_text=True)

    def config(self, system=None, tools=(), **settings):
        # All that the first stages read.
        model = SimpleNamespace(name="family", tokenizer=self.tokenizer, vision=None, default_system="")
        return prompt_config(model, Conversation(system=system, tools=tools), Settings(**settings))

    def prompt(self, *messages, reply=True, **options):
        config = self.config(**options)
        return render(config, normalise(config, messages), reply=reply).text

    def written(self, tools, calls):
        """Calls as the next prompt holds them, which is how the model was taught to write them."""
        made = tuple(tool_call(f"c{n}", name, json.dumps(arguments)) for n, (name, arguments) in enumerate(calls))
        turns = [Message("user", "ZqAsk"), Message("assistant", "", tool_calls=made)]
        turns += [Message("tool", "ZqResult", tool_call_id=call["id"]) for call in made]
        text = self.tokenizer.decode(self.tokenizer.encode_escaped(self.prompt(*turns, tools=tools)))
        turn, format = text.partition("ZqResult")[0].rpartition("ZqAsk")[2], self.traits.tools.format
        turn = turn[turn.index(format.opening or ("to=" if format.closing else "{")) :]
        if format.opening and format.closing:
            return turn[: turn.rindex(format.closing) + len(format.closing)]
        return turn[: turn.rindex("}]" if format.listed else "}") + 1 + format.listed]

    def _parser(self, tools):
        return ReplyParser(self.config(tools=tools).syntax)

    def shown(self, tools, begun):
        """The text that has come out of a reply that is not over."""
        return self._parser(tools).add(begun).text

    def read(self, tools, pieces, whole=True):
        """The text and the calls of a reply."""
        parser = self._parser(tools)
        parts = [*map(parser.add, pieces), parser.finish(whole=whole)]
        calls = [call["function"] for part in parts for call in part.tool_calls]
        return "".join(part.text for part in parts), [(call["name"], json.loads(call["arguments"])) for call in calls]

    def allows(self, tools, reply, mode="auto"):
        """Whether the grammar lets a model write this reply and end it."""
        grammar = call_grammar(self.traits, tools, ToolChoice(mode), Settings())
        matcher, tokens = LLMatcher(self._vocabulary, grammar, log_level=0), self.tokenizer.encode(reply)
        assert not matcher.is_error(), matcher.get_error()
        ends = self.tokenizer.end_tokens
        for token in tokens[:-1] if tokens[-1] in ends else tokens:
            for each in self._spelled(token) if token in ends else [token]:  # within a value, it can only be text
                if not (matcher.compute_logit_bias()[each] and matcher.consume_token(each)):
                    return False
        return matcher.is_accepting()

    def _spelled(self, token):
        return [id for letter in self.tokenizer.decode([token]) for id in self.tokenizer.encode(letter)]

    def fault(self, rng):
        """What goes wrong with one random turn of calls, or None."""
        maker = Maker(rng)
        made = [maker.tool(name) for name in rng.sample(NAMES, 3)]
        tools = definitions([tool for tool, _ in made])
        count = rng.randint(1, 2) if self.traits.tools.writes_several else 1
        calls = [(tool["name"], arguments) for tool, arguments in made[:count]]
        reply = self.written(tools, calls)
        pieces = re.findall(rf"(?s).{{1,{rng.randint(1, 9)}}}", reply)
        for read in (self.read(tools, [reply]), self.read(tools, pieces)):
            if json.dumps(read, sort_keys=True) != json.dumps(["", calls], sort_keys=True):
                return f"{reply!r} holds {calls}, but is read as {read}"
        for mode in ("auto",) if "extra" in reply else ("auto", "required"):
            if not self.allows(tools, reply, mode):
                return f"{reply!r} is forbidden under {mode}, with {tools[:count]}"
        return None
