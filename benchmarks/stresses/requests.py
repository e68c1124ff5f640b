"""Tiny random models that think and call tools, and random requests for them."""

import base64
import random
from pathlib import Path
from typing import Any

from tests.chat.dialects import CALL, THINK
from tests.seeing import MARKERS, MARKS, drawing, make_seeing_model, saved
from tests.tiny import SPECIAL, write_tokenizer

Request = dict[str, Any]

_SEEING_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    '{% for c in m.tool_calls or [] %}<tool_call>\n{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}'
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think></think>' if enable_thinking is false else '<think>' }}{% endif %}"
)
_SYSTEMS = ["Answer in few words, and name each thing once. " * 2, "You sort the tickets of a small harbour office."]
_WORDS = ["the cat", "sat on", "the mat", "été", "日本", "1, 2, 3", "\n", "and then"]
_SCHEMAS = [
    {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False},
    {"type": "object", "properties": {"to": {"enum": ["north", "south"]}, "n": {"type": "integer"}}},
    {"type": "object", "properties": {"say": {"type": "string", "maxLength": 4}}, "required": ["say"]},
]
_TOOLS = [{"type": "function", "function": {"name": f"f{n}", "parameters": each}} for n, each in enumerate(_SCHEMAS)]
_SETTINGS = {
    "temperature": [0.5, 0.9, 1.3],
    "top_k": [3, 40],
    "top_p": [0.6, 0.95],
    "min_p": [0.05],
    "repetition_penalty": [1.3],
    "presence_penalty": [0.5],
    "stop": [["e"], ["th", "\n"]],
    "think": [True, False],
    "think_budget": [0, 2, 7],
}


def make_seeing_agent(folder: Path, family: str) -> Path:
    template = _SEEING_TEMPLATE.replace("MARKER", MARKERS.get(family, "<image>"))
    write_tokenizer(make_seeing_model(folder, family), template, [*SPECIAL, *MARKS, *THINK, *CALL])
    return folder


def random_request(dice: random.Random, seed: int, *, sees: bool) -> Request:
    """In the shape that both `Session.submit` and Chat Completions take."""
    request: Request = {"messages": _messages(dice, sees), "seed": seed, "max_tokens": dice.randint(1, 24)}
    request |= {name: dice.choice(values) for name, values in _SETTINGS.items() if dice.random() < 0.35}
    if dice.random() < 0.3:
        request["tools"] = tools = _TOOLS[: dice.randint(1, 2)]
        named = {"type": "function", "function": {"name": tools[-1]["function"]["name"]}}
        request |= {"tool_choice": dice.choice(["auto", "required", "none", named]), "max_tokens": 70}
    if dice.random() < 0.3:
        request["schema"] = dice.choice(_SCHEMAS)
    elif dice.random() < 0.1:
        request["regex"] = r"(ab|é){2,6}\d"
    return request


def picture_part(data: bytes) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}}


def _messages(dice: random.Random, sees: bool) -> list[dict[str, Any]]:
    """Few system prompts, words and pictures, so that requests share their prefixes."""

    def text() -> str:
        return "So " + " ".join(dice.choices(_WORDS, k=dice.randint(1, 6)))

    def question() -> dict[str, Any]:
        count = dice.choice([0, 1, 1, 2]) if sees else 0
        pictures = [picture_part(saved(drawing(dice.randrange(3)))) for _ in range(count)]
        return {"role": "user", "content": [*pictures, {"type": "text", "text": text()}] if pictures else text()}

    messages = [{"role": "system", "content": dice.choice(_SYSTEMS)}] if dice.random() < 0.7 else []
    if dice.random() < 0.3:
        messages += [question(), {"role": "assistant", "content": text()}]
    return [*messages, question()]
