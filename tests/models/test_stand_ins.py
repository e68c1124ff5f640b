"""The chat templates that stand in for Ollama's."""

import random

import pytest

from edgespec import Message
from edgespec.chat.tools.definitions import definitions
from edgespec.models.loading.stand_ins import stand_in_for
from edgespec.session.output.tool_calls import tool_call
from tests.chat.round_trip import Family

HARMONY = "<|start|>assistant<|channel|>"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = definitions([{"name": "sky", "description": "Looks up.", "parameters": SCHEMA}])
CALLED = [
    Message("user", "Rain?"),
    Message("assistant", "", thinking="Look.", tool_calls=(tool_call("a", "sky", '{"city": "Oslo"}'),)),
    Message("tool", "Sleet.", tool_call_id="a"),
]


@pytest.fixture
def family(tmp_path):
    def make(go_template="", renderer="", **config):
        return Family(stand_in_for(go_template, renderer, config).template, tmp_path)

    return make


@pytest.mark.parametrize(
    ("opening", "closing"),
    [("<|im_start|>{}\n", "<|im_end|>\n"), ("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>")],
)
def test_a_plain_one_writes_each_turn_and_puts_a_result_in_the_users(family, opening, closing):
    system, user, assistant = map(opening.format, ("system", "user", "assistant"))
    plain = family(assistant + closing)
    assert plain.prompt(CALLED[0], system="Hoot.") == f"{system}Hoot.{closing}{user}Rain?{closing}{assistant}"
    assert "Sleet." in plain.prompt(*CALLED, tools=TOOLS).rpartition(user)[2]


def test_gemma_4_is_told_its_tools_and_whether_to_think(family):
    large, small = family(renderer="gemma4"), family(renderer="gemma4", hidden_size_per_layer_input=256)
    asked = "<s><|turn>user\nRain?<turn|>\n<|turn>model\n"
    assert (small.prompt(CALLED[0]), large.prompt(CALLED[0])) == (asked, f"{asked}<|channel>thought\n<channel|>")
    assert large.prompt(*CALLED, system="Hoot.", tools=TOOLS, think=True).replace('<|"|>', "'") == (
        "<s><|turn>system\n<|think|>\nHoot.<|tool>declaration:sky{description:'Looks up.',parameters:{properties:"
        "{city:{description:'Where',type:'STRING'}},required:['city'],type:'OBJECT'}}<tool|><turn|>\n"
        "<|turn>user\nRain?<turn|>\n<|turn>model\n<|channel>thought\nLook.\n<channel|>"
        "<|tool_call>call:sky{city:'Oslo'}<tool_call|><|tool_response>response:sky{value:'Sleet.'}<tool_response|>"
    )


def test_harmony_is_told_its_tools_and_how_hard_to_think(family):
    prompt = family(HARMONY).prompt(*CALLED, system="Hoot.", tools=TOOLS, template_args={"reasoning_effort": "low"})
    system, _, rest = prompt.partition("<|end|>")
    assert "\nReasoning: low\n" in system and rest == (
        "<|start|>developer<|message|># Instructions\n\nHoot.\n\n# Tools\n\n## functions\n\nnamespace functions {\n\n"
        "// Looks up.\ntype sky = (_: {\n// Where\ncity: string,\n}) => any;\n\n} // namespace functions<|end|>"
        "<|start|>user<|message|>Rain?<|end|><|start|>assistant<|channel|>analysis<|message|>Look.<|end|>"
        '<|start|>assistant to=functions.sky<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>'
        '<|start|>functions.sky to=assistant<|channel|>commentary<|message|>"Sleet."<|end|><|start|>assistant'
    )


@pytest.mark.parametrize("given", [{"go_template": HARMONY}, {"renderer": "gemma4"}])
def test_calls_are_written_in_a_form_that_is_read_back(family, given):
    own = family(**given)
    assert own.traits.tools.writes_calls and [own.fault(random.Random(seed)) for seed in range(5)] == [None] * 5
