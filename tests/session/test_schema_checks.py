"""A schema that llguidance refuses is enforced as far as it can be, and the rest is checked on the finished answer."""

import json

import pytest
from llguidance import LLMatcher

import edgespec
from edgespec import InputError
from edgespec.session.grammars import enforceable_schema, json_rule
from edgespec.session.schemas import checking
from tests.doubles import Knowing, scripted
from tests.tiny import END

ADDRESS = {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"}
UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node", "minProperties": 1}}}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
CASES = {  # the keyword that an error names: a schema, a value that fits it, and one that only the check can refuse
    "pattern": (ADDRESS, "a.b@c.d", "a..b@c.d"),
    "pattern, with a back-reference": ({"pattern": r"^(?<first>\w)\p{L}*\k<first>$"}, "aéa", "aéb"),
    "pattern, as JavaScript reads it": ({"pattern": r"^(.)\1[\d-]\w$"}, "aa1b", "aa1b\n"),
    "uniqueItems": (UNIQUE, [1, 2], [1, 1]),
    "not": ({"type": "string", "not": {"const": "no"}}, "yes", "no"),
    "oneOf": ({"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 5}]}, 3, 7),
    "contains": ({"items": {"multipleOf": 0.1}, "contains": {"const": 0.3}}, [0.3], [0.2]),
    "format": ({"type": "string", "format": "regex"}, "a+", "(a"),
    "required, after if": ({"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
    "dependencies": (DRAFT_7 | {"dependencies": {"a": ["b"]}}, {"b": 2}, {"a": 1}),
    "additionalProperties": (
        {"patternProperties": {"^(?!x)": {"type": "integer"}}, "additionalProperties": False},
        {"a": 1},
        {"x": 1},
    ),
    "type, under overlapping keys": (
        {"patternProperties": {"^a": {"type": "integer"}, "b$": {"minimum": 2}}},
        {"ab": 2},
        {"ab": "2"},
    ),
    "minProperties": ({"$defs": {"node": NODE}, "$ref": "#/$defs/node"}, {"next": {"a": 1}}, {"next": {}}),
    "uniqueItems, in a property named not": ({"properties": {"not": UNIQUE}}, {"not": [1]}, {"not": [1, 1]}),
}


@pytest.fixture(scope="module")
def answer(tiny):
    """The stream of a model that wants to write some JSON."""
    session, script = scripted(tiny())

    def stream(value, schema, *, drafted=False, **settings):
        script.tokens, script.start = [*json.dumps(value, ensure_ascii=False).encode(), END], 1
        session.set_draft(Knowing([*b"x", *script.tokens]) if drafted else "none")
        return session.submit("x", raw=True, schema=schema, draft_tokens=8 * drafted, **{"max_tokens": 99} | settings)

    return stream


@pytest.mark.parametrize("name", CASES)
def test_a_value_that_fits_is_the_answer_and_one_that_does_not_is_an_error(answer, name):
    schema, right, wrong = CASES[name]
    assert json.loads(answer(right, schema).result().text) == right
    with pytest.raises(InputError, match=f"does not match the schema's {name.partition(',')[0]} at"):
        answer(wrong, schema).result()


@pytest.mark.parametrize("drafted", [False, True])
def test_the_whole_text_comes_before_the_error_with_any_drafter(answer, drafted):
    texts = []
    with pytest.raises(InputError, match=r"uniqueItems at \$: \[1, 2, 1\]"):
        for chunk in answer([1, 2, 1], UNIQUE, drafted=drafted):
            texts.append(chunk.text)
    assert "".join(texts) == "[1, 2, 1]"


@pytest.mark.parametrize("drafted", [False, True])
@pytest.mark.parametrize(("cut", "reason"), [({"max_tokens": 6}, "length"), ({"stop": "]"}, "stop")])
def test_a_reply_that_is_cut_short_is_not_checked(answer, drafted, cut, reason):
    assert answer([1, 1], UNIQUE, drafted=drafted, **cut).result().finish_reason == reason


def test_the_rest_of_a_pattern_still_guides_the_reply_and_that_is_said_once(answer, notices):
    schema = {"anyOf": [{"not": {}}, {"type": "string", "pattern": r"^(?!b)\b[ab]@(?<!x)c$"}]}
    assert [answer(123, schema).result().text for _ in range(2)] == ['"a@c"'] * 2
    assert len(notices()) == 1 and "checked at its end" in notices()[0]


def test_a_continued_reply_is_checked_whole(tiny):
    session = edgespec.load(tiny())

    def continued(start):
        messages = [{"role": "user", "content": "go"}, {"role": "assistant", "content": start}]
        return next(session.generate([{"messages": messages}], schema=UNIQUE, logit_bias={ord("]"): 99})).text

    assert continued("[1, 2") == "]"
    with pytest.raises(InputError, match="uniqueItems"):
        continued("[1, 1")


def test_a_beam_that_does_not_match_is_left_out(tiny):
    session = edgespec.load(tiny())
    beams = session.beam_search("go", beams=3, schema={"enum": [1, 2, 3], "not": {"const": 2}})
    assert sorted(beam.text for beam in beams) == ["1", "3"]
    with pytest.raises(InputError, match="does not match"):
        session.beam_search("go", beams=2, schema={"enum": [1, 2], "not": {"type": "integer"}})


SLOW, LONG = r"^(a|aa)+\1$", "a" * 70 + "!"
DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {}}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": SLOW}, LONG),
        (DRAFT_7 | {"pattern": SLOW, "items": {"$ref": "#"}}, [LONG]),
        ({"patternProperties": {SLOW: {}}, "unevaluatedProperties": False}, {LONG: 1}),
        ({"$defs": DOUBLING, "not": {"$ref": "#/$defs/d0"}}, 1),
    ],
)
def test_no_schema_can_hang_the_check(answer, monkeypatch, schema, value):
    monkeypatch.setattr(checking, "_SECONDS", 0.02)
    with pytest.raises(InputError, match="takes too long"):
        answer(value, schema).result()


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (UNIQUE, {"type": "array", "items": {"type": "integer"}}),
        ({"type": "string", "format": "shoe-size", "maxLength": 2**53}, {"type": "string"}),
        ({"type": "object", "required": True}, {"type": "object"}),
        ({"items": {"$ref": "https://example.invalid/a"}}, {"items": {}}),
        ({"items": {"$ref": "#/not"}, "not": {"type": "null"}}, {"items": {}}),
        ({"pattern": r"^a(?=(b|[)])\)){2}c\(?!$"}, {"pattern": r"^ac\(?!$"}),
        ({"const": {"not": 1}, "uniqueItems": True}, {"const": {"not": 1}}),
        ({"oneOf": [{"type": "null"}, {"type": "string"}]}, {"oneOf": [{"type": "null"}, {"type": "string"}]}),
    ],
)
def test_the_enforceable_part_of_any_schema_compiles(schema, expected):
    before = json.dumps(schema)
    assert enforceable_schema(schema) == expected and json.dumps(schema) == before
    assert not LLMatcher.validate_grammar(f"start: {json_rule(expected)}")
