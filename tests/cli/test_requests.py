import json

import pytest

from tests.cli.conftest import ENDLESS, assert_refused

MESSAGES = [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}]
BODY = {"model": "gpt-4o", "messages": MESSAGES, "max_completion_tokens": 3, "logprobs": True, "n": 1, "stream": False}
ALIKE = [
    {"id": 0, "messages": MESSAGES, "max_tokens": 3, "logprobs": 0},
    {"id": 1, "prompt": "Hi", "system": "S", "model": "gpt-4o", "max_tokens": 3, "logprobs": 0},
    {"id": 2, "messages": MESSAGES[1:], "system": "S", "max_tokens": 3, "logprobs": 0},
    {"custom_id": 3, "method": "POST", "url": "/v1/chat/completions", "body": BODY},
]


@pytest.mark.parametrize(
    "text",
    ["\n".join(map(json.dumps, ALIKE)), json.dumps(ALIKE), json.dumps(ALIKE, indent=1)],
    ids=["lines", "array", "indented array"],
)
def test_one_request_in_each_spelling_gets_one_answer(edgespec, model, notices, text):
    result = edgespec("generate", "-m", model, "--input", "-", "--system", "Other", *ENDLESS, stdin=text)
    replies = [json.loads(line) for line in result.out.splitlines()]
    assert [reply["id"] for reply in replies] == [0, 1, 2, 3]
    answers = [(reply["tokens"], reply["stats"]["prompt_tokens"], len(reply["logprobs"])) for reply in replies]
    assert answers == [answers[0]] * 4 and answers[0][2] == 3
    assert notices() == [f"Requests that name the model gpt-4o are answered by {model}."]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('\n{"prompt": "a\\ud83d"}', "not valid Unicode"),
        ('[{"prompt": "a"},\n {"prompt": "a", "system": 1}]', "must be text"),
        ('[{"prompt": "a"},\n {"prompt": "a"}', "must be closed"),
        ('[{"prompt": "a"}\n] {"prompt": "b"}', "the whole file"),
        ('\n{"prompt": "cut", \n{"prompt": "b"}', "not JSON"),
        ('\n{"prompt": "a", "n": 2}', '"n" must be 1'),
        ('\n{"prompt": "a", "reasoning_effort": []}', "reasoning_effort must be"),
        ('\n{"url": "/v1/embeddings", "body": {"input": "a"}}', "not /v1/embeddings"),
        ('\n{"url": "/v1/completions", "body": {"prompt": "a"}}', "--raw"),
        ('\n{"messages": [{"role": "assistant", "content": "a"}]}', "no message to answer"),
    ],
)
def test_a_bad_request_is_refused_by_its_line_before_the_model_loads(edgespec, text, cause):
    result = edgespec("generate", "-m", "no/model", "--input", "-", stdin=text)
    assert_refused(result, cause)
    assert "Line 2 of standard input" in result.err


@pytest.mark.parametrize("flags", [[], ["--raw"]])
def test_an_argument_that_is_not_unicode_is_refused_before_the_model_loads(edgespec, flags):
    assert_refused(edgespec("generate", "caf\udce9", "-m", "no/model", *flags), "not valid Unicode, at character 3")


@pytest.mark.parametrize("flag", ["--regex", "--prediction"])
def test_a_setting_that_is_not_unicode_is_refused_before_the_model_loads(edgespec, flag):
    assert_refused(edgespec("generate", "Hi", flag, "caf\udce9", "-m", "no/model"), f"{flag[2:]} is not valid Unicode")


@pytest.mark.parametrize(
    "wrapper", ["%s\x1a", '{"name": "a", "schema": %s}', '{"type": "json_schema", "json_schema": {"schema": %s}}']
)
def test_a_schema_file_holds_with_openais_wrapper_or_a_point_in_a_count(edgespec, model, tmp_path, wrapper):
    (tmp_path / "s").write_text(wrapper % '{"type": "string", "minLength": 2.0, "maxLength": 2.0}')
    result = edgespec("generate", "Hi", "-m", model, "--schema", "s", "--logit-bias", "97=99", "--max-tokens", 9)
    assert result.out == '"aa"\n'


def test_a_schema_file_that_is_not_json_is_named(edgespec, tmp_path):
    (tmp_path / "s.json").write_text('{"type": "string",}')
    assert_refused(edgespec("generate", "Hi", "-m", "no/model", "--schema", "s.json"), "in s.json is not JSON")
