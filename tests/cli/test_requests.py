import json
from contextlib import closing

import pytest

from tests.cli.conftest import ENDLESS, assert_refused
from tests.server.rig import CHAT, COMPLETIONS, ROUTES, Rig, asking, make_agent_model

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


def test_a_line_gets_the_answer_that_the_server_gives_its_body(edgespec, tmp_path, notices):
    history = [{"role": "narrator", "content": [{"type": "input_audio"}, "cut \ud83d"]}, *MESSAGES]
    extras = [
        {"chat_template_kwargs": {"enable_thinking": False}, "repeat_penalty": 1.3, "modalities": ["text"]},
        {"enable_thinking": False, "verbosity": "low", "prediction": {"type": "content", "content": "abc"}},
        {"seed": -1, "top_k": -1, "temperature": 0, "stop": [""], "n_predict": -1, "prompt_cache_key": "a"},
        {"messages": history, "tools": [{"type": "custom", "custom": {"name": "patch"}}], "tool_choice": "none"},
    ]
    bodies = [(CHAT, {"messages": MESSAGES, "max_tokens": 4} | extra) for extra in extras]
    bodies += [(route, asking(route)) for route in ROUTES]
    bodies += [(COMPLETIONS, asking(COMPLETIONS, suffix="c")), ("/v1/messages", asking(CHAT, system=[{"text": "S"}]))]
    folder = make_agent_model(tmp_path / "agent")
    with closing(Rig(folder)) as rig:
        for route, body in bodies:
            rig.answer(route, body)
        served = [rig.submit(request, raw=True).result() for request in rig.submitted]
    lines = "\n".join(json.dumps({"url": route, "body": body}) for route, body in bodies)
    result = edgespec("generate", "-m", folder, "--raw", "--input", "-", stdin=lines)
    replies = [json.loads(line) for line in result.out.splitlines()]
    assert [(reply["tokens"], reply["stats"]["prompt_tokens"]) for reply in replies] == [
        (list(reply.tokens), reply.stats.prompt_tokens) for reply in served
    ]
    assert any("prompt_cache_key" in notice for notice in notices())


def test_anthropic_s_body_is_known_without_its_url_or_with_a_query(edgespec, model):
    body = {"messages": MESSAGES[1:], "system": [{"type": "text", "text": "S"}], "max_tokens": 2}
    lines = [body, {"url": "/v1/messages?beta=true", "body": body}, {"url": "/v1/messages", "body": body}]
    result = edgespec("generate", "-m", model, "--input", "-", stdin=json.dumps(lines))
    replies = [(each["tokens"], each["stats"]["prompt_tokens"]) for each in map(json.loads, result.out.splitlines())]
    assert replies == [replies[0]] * 3


def test_a_suffix_that_the_model_cannot_take_fails_only_its_line(edgespec, model):
    lines = [{"prompt": "a", "suffix": "c", "id": "gap"}, {"prompt": "a", "max_tokens": 1}]
    result = edgespec("generate", "-m", model, "--raw", "--input", "-", stdin=json.dumps(lines))
    failed, answered = map(json.loads, result.out.splitlines())
    assert failed["id"] == "gap" and "suffix" in failed["error"] and len(answered["tokens"]) == 1
    assert "Line 1 failed" in result.err


def test_a_line_with_several_choices_gets_a_result_for_each(edgespec, model):
    line = json.dumps({"id": "a", "prompt": "Hi", "n": 2, "seed": 5, "max_tokens": 1})
    replies = map(json.loads, edgespec("generate", "-m", model, "--input", "-", stdin=line).out.splitlines())
    assert [(reply["id"], reply["seed"]) for reply in replies] == [("a", 5), ("a", 6)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('\n{"prompt": "a\\ud83d"}', "not valid Unicode"),
        ('[{"prompt": "a"},\n {"prompt": "a", "system": 1}]', "must be text"),
        ('[{"prompt": "a"},\n {"prompt": "a"}', "must be closed"),
        ('[{"prompt": "a"}\n] {"prompt": "b"}', "the whole file"),
        ('\n{"prompt": "cut", \n{"prompt": "b"}', "not JSON"),
        ('\n{"prompt": "a", "n": 65}', "n: Input should be"),
        ('\n{"prompt": "a", "reasoning_effort": []}', "reasoning_effort: Input should be"),
        ('\n{"url": "/v1/embeddings", "body": {"input": "a"}}', "not /v1/embeddings"),
        ('\n{"url": "/v1/completions", "body": {"prompt": "a"}}', "--raw"),
        ('\n{"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}', "messages[0].content[0]"),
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
