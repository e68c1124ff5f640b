"""A template is given tools, efforts and conversations in a form that it takes."""

import pytest

from edgespec import Message
from edgespec.chat.template.efforts import EFFORTS
from edgespec.chat.tools.definitions import definitions
from tests.chat.call_templates import TEMPLATES
from tests.chat.dialects import THINK, Actor
from tests.chat.round_trip import NESTED, ODD_CONVERSATIONS, Family
from tests.tiny import SPECIAL, TEMPLATE, make_model, write_tokenizer

ASK = Message("user", "Go on.")
_HEAD = "{% for t in tools %}{{ t.function.name }} {{ t.function.description }} LIST{% endfor %}"
_WALK = (
    "{% macro walk(properties) %}{% for name, p in properties.items() %}{{ name }}: {{ p['type'] + p.description }}"
    "{% if p.default is defined %}{{ ' default ' + p.default }}{% endif %}{{ p.enum }}"
    "{% if p.properties %}({{ walk(p.properties) }}){% endif %}"
    "{% if p['items'] is mapping %}[{{ walk({'': p['items']}) }}]{% endif %}{% endfor %}{% endmacro %}"
)
LISTINGS = {
    "prints JSON": "{{ t.function.parameters | tojson }}",
    "walks": "{{ walk(t.function.parameters.properties) }}",
    "shows only names": "{{ t.function.parameters.properties | join(',') }}",
}


def listing_tools(way):
    return _WALK + TEMPLATES["hermes"].replace("{{ tools | tojson }}", _HEAD.replace("LIST", LISTINGS[way]))


@pytest.mark.parametrize("way", LISTINGS)
def test_a_template_shows_the_whole_of_a_nested_schema(tmp_path, way):
    tools, words = NESTED
    model = Family(listing_tools(way), tmp_path)
    prompt = model.prompt(ASK, tools=tools)
    assert model.traits.tools.writes_calls and [word for word in words if word not in prompt] == []
    assert "#/$defs/Part" not in prompt
    assert ("burrow: integer" in prompt) == (way == "walks")


def test_a_parameter_that_a_template_takes_for_a_keyword_is_still_shown(tmp_path):
    template = listing_tools("walks").replace("properties.items()", "properties.items() if name != 'type'")
    tools = definitions([{"name": "f", "description": "Any type.", "parameters": {"properties": {"type": {}}}}])
    assert '"properties": {"type": {}}' in Family(template, tmp_path).prompt(ASK, tools=tools)


def test_references_that_stand_for_billions_of_schemas_are_written_out_only_so_far(tmp_path):
    levels = {f"L{n}": {"properties": {key: {"$ref": f"#/$defs/L{n + 1}"} for key in "abcdefgh"}} for n in range(12)}
    tools = definitions([{"name": "f", "parameters": {"$ref": "#/$defs/L0", "$defs": levels | {"L12": {}}}}])
    model = Family(TEMPLATES["hermes"], tmp_path)
    assert len(model.prompt(ASK, tools=tools)) < 100_000
    assert model.allows(tools, '<tool_call>\n{"name": "f", "arguments": {"h": {"h": {}}}}\n</tool_call>')


def test_a_mark_in_a_definition_is_shown_as_it_is_by_a_template_that_prints_python(tmp_path):
    model = Family(TEMPLATES["hermes"].replace("tools | tojson", "tools"), tmp_path)
    ids = model.tokenizer.encode_escaped(model.prompt(ASK, tools=definitions([{"name": "f", "description": "<s>!"}])))
    assert "'<s>!'" in model.tokenizer.decode(ids) and model.tokenizer.table["<s>"] not in ids


def _only(variable, words, otherwise):
    return (
        f"{{% if {variable} is defined %}}{{{{ {variable} if {variable} in {words} else {otherwise} }}}}{{% endif %}}"
    )


@pytest.mark.parametrize(
    ("start", "told"),
    [
        (
            _only("reasoning_effort", ["low", "medium", "xhigh"], "raise_exception('No.')"),
            "low low low medium xhigh xhigh xhigh",
        ),
        (_only("thinking_effort", ["low", "high", "max"], "raise_exception('No.')"), "low low low high high max max"),
        (_only("reasoning_effort", ["none", "high"], "raise_exception('No.')"), "none high high high high high high"),
        (_only("reasoning_effort", ["high", "max"], "'plain'"), "plain plain plain plain high max max"),
        ("{{ reasoning_effort }}", "low low low medium high high high"),
    ],
    ids=["refuses others", "has its own name", "can be off", "ignores others", "passes any on"],
)
def test_each_effort_becomes_the_nearest_that_the_template_knows(tmp_path, start, told):
    model = Family(start + TEMPLATE, tmp_path)
    prompts = [model.prompt(ASK, template_args={"reasoning_effort": effort}) for effort in EFFORTS]
    assert " ".join(prompt.partition("<|im_start|>")[0] for prompt in prompts) == told


def test_an_effort_may_be_what_opens_a_thought_and_choose_its_marks(tmp_path, monkeypatch):
    opening = "{{ {'low': '<think_fast>', 'high': '<think>'}.get(reasoning_effort, '') }}"
    write_tokenizer(make_model(tmp_path), TEMPLATE + opening, [*SPECIAL, *THINK])
    chat = Actor(tmp_path, monkeypatch).says("a</think_fast>b", "c</think>d", "e").chat()
    replies = [
        chat.send("Go", **each) for each in ({"template_args": {"reasoning_effort": "low"}}, {"think": True}, {})
    ]
    assert [(reply.thinking, reply.text) for reply in replies] == [("a", "b"), ("c", "d"), ("", "e")]


@pytest.mark.parametrize("name", ODD_CONVERSATIONS)
def test_a_strict_template_takes_any_conversation(tmp_path, name):
    alternate = "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even) or m.role == 'system' %}"
    model = Family(f"{alternate}{{{{ raise_exception('No.') }}}}{{% endif %}}{{% endfor %}}{TEMPLATE}", tmp_path)
    prompt = model.prompt(*ODD_CONVERSATIONS[name], system="Rules.")
    assert [each.content for each in ODD_CONVERSATIONS[name] if each.content not in prompt] == []


@pytest.mark.parametrize(
    ("shown", "closing"),
    [
        ("{% if m.reasoning %}<think>\n{{ m.reasoning }}\n</think>\n\n{% endif %}", "\n</think>\n\n"),
        ("{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}", "</think>"),
        ("{# <think> #}", "\n</think>\n\n"),
    ],
    ids=["on lines of its own", "tight", "only when empty"],
)
@pytest.mark.parametrize("settings", [{}, {"regex": "Yes"}], ids=["free", "held"])
def test_a_budget_closes_a_thought_as_the_template_does(tmp_path, monkeypatch, shown, closing, settings):
    off = "{% if enable_thinking is false %}<think>\n\n</think>\n{% endif %}"
    write_tokenizer(
        make_model(tmp_path), TEMPLATE.replace("{{ m.content", shown + "{{ m.content") + off, [*SPECIAL, *THINK]
    )
    session = Actor(tmp_path, monkeypatch).says("<think>plan" + "x" * len(closing.replace("</think>", "x")) + "Yes")
    reply = session.chat().send("Go", think_budget=4, **settings)
    assert (session.decode(reply.tokens[:-1]), reply.thinking, reply.text) == (
        f"<think>plan{closing}Yes",
        "plan",
        "Yes",
    )
