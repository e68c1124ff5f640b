"""A small chat template for each format of calls, written as the family's own lays its calls out."""

_FRAME = (
    "MACROS{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}OPENING"
    "{% for c in m.tool_calls %}{% set name, args = c.function.name, c.function.arguments %}CALL"
    "{% if not loop.last %}BETWEEN{% endif %}{% endfor %}CLOSING{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_ARGUMENTS = "{{ args | tojson }}"
_OBJECT = f'{{"name": "{{{{ name }}}}", "arguments": {_ARGUMENTS}}}'
_WITH_ID = _OBJECT[:-1] + ', "id": "{{ c.id }}"}'
_AS_JSON = "{{ v if v is string else v | tojson }}"
_TYPE = (
    "{{ 'string' if v is string else 'null' if v is none else 'boolean' if v is boolean else 'number' if v is number"
    " else 'object' if v is mapping else 'array' }}"
)


def _template(call, opening="", closing="", between="", macros=""):
    parts = {"MACROS": macros, "OPENING": opening, "CLOSING": closing, "BETWEEN": between}
    template = _FRAME.replace("CALL", call)
    for name, part in parts.items():
        template = template.replace(name, part)
    return template.replace("%}\n", "%}{{ '\\n' }}")  # or Jinja would drop that line end


def _each(argument, between=""):
    return f"{{% for k, v in args.items() %}}{argument}{{{{ '' if loop.last else '{between}' }}}}{{% endfor %}}"


def _invocations(section, prefix, attribute=""):
    argument = f'<{prefix}parameter name="{{{{ k }}}}"{attribute}>{_AS_JSON}</{prefix}parameter>\n'
    call = f'<{prefix}invoke name="{{{{ name }}}}">\n{_each(argument)}</{prefix}invoke>\n'
    return _template(call, f"<{section}>\n", f"</{section}>")


def _keys_and_values(prefix, gap):
    argument = f"<{prefix}arg_key>{{{{ k }}}}</{prefix}arg_key>{gap}<{prefix}arg_value>{_AS_JSON}</{prefix}arg_value>"
    return _template(f"<{prefix}tool_call>{{{{ name }}}}{gap}{_each(argument + gap)}</{prefix}tool_call>", between=gap)


def _gemma(opening, closing, quote):
    macro = (
        f"{{% macro show(v) %}}{{% if v is string %}}{quote}{{{{ v }}}}{quote}{{% elif v is mapping %}}{{{{ '{{' }}}}"
        "{% for k, x in v.items() %}{{ k }}:{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
        "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
        "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    )
    return _template(f"{opening}call:{{{{ name }}}}{{{{ show(args) }}}}{closing}", macros=macro)


_DSML_TYPE = " string=\"{{ 'true' if v is string else 'false' }}\""
_CDATA = "{% if v is string and ('<' in v or '&' in v or '\\n' in v) %}<![CDATA[{{ v }}]]>{% else %}{{ v }}{% endif %}"
_KIMI_ARGUMENT = f'<|open|>argument key="{{{{ k }}}}" type="{_TYPE}"<|sep|>{_AS_JSON}<|close|>argument<|sep|>'

TEMPLATES = {
    "hermes": _template(f"<tool_call>\n{_OBJECT}\n</tool_call>", between="\n"),
    "lfm2": _template(
        "{{ name }}(" + _each("{{ k }}={% if v is string %}'{{ v }}'{% else %}{{ v }}{% endif %}", ", ") + ")",
        "<|tool_call_start|>[",
        "]<|tool_call_end|>",
        ", ",
    ),
    "granite 3": _template(_OBJECT, "<|tool_call|>[", "]", ", "),
    "gpt-oss": _template(
        f" to=functions.{{{{ name }}}}<|channel|>commentary json<|message|>{_ARGUMENTS}",
        closing="<|call|>",
        between="<|end|><|start|>assistant",
    ),
    "qwen3.5": _template(
        "<tool_call>\n<function={{ name }}>\n"
        + _each("<parameter={{ k }}>\n{{ v | tojson if v is mapping else v }}\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
    ),
    "seed": _template(
        "<seed:tool_call>\n<function={{ name }}>\n"
        + _each("<parameter={{ k }}>{{ v }}</parameter>\n")
        + "</function>\n</seed:tool_call>"
    ),
    "glm": _keys_and_values("", ""),
    "longcat": _keys_and_values("longcat_", "\n"),
    "longcat json": _template(f"<longcat_tool_call>\n{_OBJECT}\n</longcat_tool_call>"),
    "minimax": _invocations("minimax:tool_call", ""),
    "muse": _invocations("atem:function_calls", "atem:"),
    "deepseek 3.2": _invocations("｜DSML｜function_calls", "｜DSML｜", _DSML_TYPE),
    "deepseek 4": _invocations("｜DSML｜tool_calls", "｜DSML｜", _DSML_TYPE),
    "kimi k3": _template(
        '<|open|>call tool="{{ name }}" index="{{ loop.index }}"<|sep|>'
        + _each(_KIMI_ARGUMENT)
        + "<|close|>call<|sep|>",
        "<|open|>tools<|sep|>",
        "<|close|>tools<|sep|>",
    ),
    "minicpm5": _template(
        '<function name="{{ name }}">' + _each(f'<param name="{{{{ k }}}}">{_CDATA}</param>') + "</function>",
        between="\n",
    ),
    "gemma 4": _gemma("<|tool_call>", "<tool_call|>", '<|"|>'),
    "functiongemma": _gemma("<start_function_call>", "<end_function_call>", "<escape>"),
    "kimi k2": _template(
        "<|tool_call_begin|>functions.{{ name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        f"{_ARGUMENTS}<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
    ),
    "mistral": _template(f"[TOOL_CALLS]{{{{ name }}}}[CALL_ID]{{{{ c.id }}}}[ARGS]{_ARGUMENTS}"),
    "mistral nemo": _template(_WITH_ID, "[TOOL_CALLS][", "]", ", "),
    "apriel": _template(_WITH_ID, "<tool_calls>[", "]</tool_calls>", ", "),
    "minimax m1": _template(_OBJECT + "\n", "<tool_calls>\n", "</tool_calls>"),
    "nemotron": _template(_OBJECT, "<TOOLCALL>[", "]</TOOLCALL>", ", "),
    "command": _template(
        f'\n    {{"tool_call_id": "{{{{ loop.index0 }}}}", "tool_name": "{{{{ name }}}}", "parameters": {_ARGUMENTS}}}',
        "<|START_ACTION|>[",
        "\n]<|END_ACTION|>",
        ",",
    ),
    "apertus": _template(f'{{"{{{{ name }}}}": {_ARGUMENTS}}}', "<|tools_prefix|>[", "]<|tools_suffix|>", ", "),
    "gigachat": _template(f"<|function_call|>{_OBJECT}"),
    "functionary": _template(f"<function={{{{ name }}}}>{_ARGUMENTS}</function>"),
    "llama 3": _template(_OBJECT.replace("arguments", "parameters"), between="; "),
}
