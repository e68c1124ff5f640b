"""The ways in which models write a tool call, as data. A new one is a line of `FORMATS`.

The reader and the grammar are both made from these descriptions, through `layout.py`.
"""

from dataclasses import dataclass, replace
from string import Template

from edgespec.chat.content import as_json
from edgespec.session.output.tool_calls import Calls


@dataclass(frozen=True, kw_only=True)
class Notation:
    """How a value is written as a literal. Lists, objects and numbers are as in JSON."""

    quotes: tuple[str, ...] = ('"',)
    escapes: bool = True  # a backslash in a string begins an escape
    bare_keys: bool = False  # an object's keys need no quotes
    python_words: bool = False  # True, False and None, beside JSON's words


JSON = Notation()
PYTHON = Notation(quotes=('"', "'", '"""', "'''"), python_words=True)


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """In `call` and `argument`, blank space stands for any blank space or none, and `$word` for a part that varies."""

    opening: str = ""  # the marks around a call, or around all of a turn's
    closing: str = ""
    listed: bool = False  # between the marks, calls are in square brackets
    call: str = '{"name": "$name", "arguments": {$arguments}}'
    namespace: str = ""  # what comes before a name, unless the model leaves it out
    argument: str = '"$key": $value'  # if a tag follows the value, text is written as it is, with no quotes
    notation: Notation = JSON
    verbatim: tuple[str, str] | None = None  # marks that may wrap such text
    id: str = "call{number:05d}"  # what the template is given. Mistral's insist on nine letters and digits

    @property
    def is_tagged(self) -> bool:
        """Whether each value ends at a tag, as in XML."""
        return not self.argument.endswith("$value")

    @property
    def is_json(self) -> bool:
        """Whether a whole call, with its name, is one JSON object."""
        return self.call.startswith("{")

    def write(self, calls: Calls) -> str:
        """For one of `INLINE`, whose templates leave calls to a message's content."""
        written = []
        for name, arguments in calls:
            pairs = [
                Template(self.argument).substitute(key=as_json(key)[1:-1], value=as_json(value))
                for key, value in arguments.items()
            ]
            written.append(Template(self.call).substitute(name=name, arguments=", ".join(pairs)))
        if self.listed:
            return f"{self.opening}[{', '.join(written)}]{self.closing}"
        return "\n".join(f"{self.opening}\n{call}\n{self.closing}" for call in written)


def python_escaped(text: str) -> str:
    """Text as it stands inside either kind of Python's quotes."""
    return as_json(text)[1:-1].replace("'", "\\'")


def _xml(opening: str, closing: str, call: str, argument: str) -> CallFormat:
    """Templates write what is not text with `tojson`, or else as Python prints it."""
    return CallFormat(opening=opening, closing=closing, call=call, argument=argument, notation=PYTHON)


def _keys_and_values(prefix: str) -> CallFormat:
    argument = f"<{prefix}arg_key>$key</{prefix}arg_key> <{prefix}arg_value>$value</{prefix}arg_value>"
    return _xml(f"<{prefix}tool_call>", f"</{prefix}tool_call>", "$name$arguments", argument)


def _invocations(section: str, prefix: str, attribute: str = "") -> CallFormat:
    call = f'<{prefix}invoke name="$name">$arguments</{prefix}invoke>'
    argument = f'<{prefix}parameter name="$key"{attribute}>$value</{prefix}parameter>'
    return _xml(f"<{section}>", f"</{section}>", call, argument)


def _gemma(opening: str, closing: str, quote: str) -> CallFormat:
    notation = Notation(quotes=(quote,), escapes=False, bare_keys=True, python_words=True)
    call, argument = "call:$name{$arguments}", "$key: $value"
    return CallFormat(opening=opening, closing=closing, call=call, argument=argument, notation=notation)


_FUNCTION = "<function=$name>$arguments</function>"

# Hermes, Qwen 2.5 and 3, SmolLM3, Granite 4, and any model whose template has no tools
HERMES = CallFormat(opening="<tool_call>", closing="</tool_call>")
# gpt-oss. The call is a message whose header names the tool
CHANNEL = CallFormat(closing="<|call|>", call="to=$name$header<|message|> {$arguments}", namespace="functions.")
# LFM2
PYTHONIC = CallFormat(
    opening="<|tool_call_start|>",
    closing="<|tool_call_end|>",
    listed=True,
    call="$name($arguments)",
    argument="$key=$value",
    notation=PYTHON,
)
_GRANITE_3 = CallFormat(opening="<|tool_call|>", listed=True)
INLINE = (HERMES, PYTHONIC, _GRANITE_3)

# A template's format is the first that reads back the call that the template writes.
FORMATS = (
    *INLINE,
    CHANNEL,
    # Qwen3.5, Qwen3-Coder, Nemotron 3, Step
    _xml("<tool_call>", "</tool_call>", _FUNCTION, "<parameter=$key>\n$value\n</parameter>"),
    # Seed
    _xml("<seed:tool_call>", "</seed:tool_call>", _FUNCTION, "<parameter=$key>$value</parameter>"),
    # GLM, Laguna, Ling; LongCat
    _keys_and_values(""),
    _keys_and_values("longcat_"),
    CallFormat(opening="<longcat_tool_call>", closing="</longcat_tool_call>"),
    # MiniMax-M2; Muse; DeepSeek V3.2 and V4
    _invocations("minimax:tool_call", ""),
    _invocations("atem:function_calls", "atem:"),
    _invocations("｜DSML｜function_calls", "｜DSML｜", ' string="$type"'),
    _invocations("｜DSML｜tool_calls", "｜DSML｜", ' string="$type"'),
    # Kimi K3
    _xml(
        "<|open|>tools<|sep|>",
        "<|close|>tools<|sep|>",
        '<|open|>call tool="$name" index="$id"<|sep|>$arguments<|close|>call<|sep|>',
        '<|open|>argument key="$key" type="$type"<|sep|>$value<|close|>argument<|sep|>',
    ),
    # MiniCPM5
    replace(
        _xml('<function name="', "</function>", '$name">$arguments', '<param name="$key">$value</param>'),
        verbatim=("<![CDATA[", "]]>"),
    ),
    # Gemma 4; FunctionGemma
    _gemma("<|tool_call>", "<tool_call|>", '<|"|>'),
    _gemma("<start_function_call>", "<end_function_call>", "<escape>"),
    # Kimi K2
    CallFormat(
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
        call="<|tool_call_begin|> functions.$name:$id <|tool_call_argument_begin|> {$arguments} <|tool_call_end|>",
        id="functions.{name}:{number}",
    ),
    # Mistral, since Small 3.2 and before
    CallFormat(opening="[TOOL_CALLS]", call="$name$call_id[ARGS] {$arguments}"),
    CallFormat(opening="[TOOL_CALLS]", listed=True, call='{"name": "$name", "arguments": {$arguments}$id_field}'),
    # Apriel; MiniMax-M1
    CallFormat(
        opening="<tool_calls>",
        closing="</tool_calls>",
        listed=True,
        call='{"name": "$name", "arguments": {$arguments}$id_field}',
    ),
    CallFormat(opening="<tool_calls>", closing="</tool_calls>"),
    # Nemotron Nano 2
    CallFormat(opening="<TOOLCALL>", closing="</TOOLCALL>", listed=True),
    # Command
    CallFormat(
        opening="<|START_ACTION|>",
        closing="<|END_ACTION|>",
        listed=True,
        call='{"tool_call_id": "$id", "tool_name": "$name", "parameters": {$arguments}}',
    ),
    # Apertus
    CallFormat(opening="<|tools_prefix|>", closing="<|tools_suffix|>", listed=True, call='{"$name": {$arguments}}'),
    # GigaChat
    CallFormat(opening="<|function_call|>"),
    # Functionary
    CallFormat(opening="<function=", closing="</function>", call="$name> {$arguments}"),
    # Llama 3, which has no marks
    CallFormat(call='{"name": "$name", "parameters": {$arguments}}'),
)
