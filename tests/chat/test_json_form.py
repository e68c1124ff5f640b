import json
import math

import pytest
from hypothesis import given, strategies as st

from edgespec import Conversation, DrafterStats, Message, Settings, StateError, Stats
from edgespec.chat.formats.json_form import (
    conversation_from_dict,
    conversation_to_dict,
    message_from_dict,
    message_to_dict,
)

REPLY = Message(
    "assistant",
    "a\x00b \ud83e",
    thinking="hm",
    tokens=(5, 0, 7),
    sources=(("target", 2), ("ngram", 3)),
    settings=Settings(seed=2**64 - 1, stop=("x",), stop_tokens=((1, 2),), logit_bias={3: -math.inf}),
    finish_reason="stop",
    stats=Stats(rounds=2, decode_tps=3.5, drafters={"ngram": DrafterStats(drafted_by_position=(2, 1))}),
)
FULL = Conversation(
    messages=(Message("user", ""), REPLY), system="", title="t", model="m", bits=8, adapter="a", first_in_view=1
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.parametrize("conversation", [FULL, Conversation()])
def test_a_conversation_comes_back_equal(conversation):
    assert conversation_from_dict(json.loads(json.dumps(conversation_to_dict(conversation)))) == conversation


def test_defaults_are_left_out_and_later_fields_ignored():
    assert message_to_dict(Message("user", "Hi")) == {"role": "user", "content": "Hi"}
    assert message_from_dict({"role": "user", "content": "Hi", "mood": 1}) == Message("user", "Hi")


@pytest.mark.parametrize(
    "change",
    [
        {"role": "robot"},
        {"content": None},
        {"tokens": [1.5]},
        {"settings": {"top_p": 2}},
        {"stats": {"rounds": "many"}},
        {"tokens": [-1]},
        {"tokens": [2**31]},
        {"sources": [[]]},
    ],
)
def test_a_wrong_field_is_refused(change):
    with pytest.raises(StateError, match=r"damaged: message\S* .*is not valid"):
        message_from_dict(message_to_dict(REPLY) | change)


@given(st.data(), JSON)
def test_any_value_in_any_place_is_read_or_refused(data, value):
    record = holder = conversation_to_dict(FULL)
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (holder[key] and isinstance(holder[key], dict | list) and data.draw(st.integers(0, 4))):
            break
        holder = holder[key]
    holder[key] = value
    try:
        conversation = conversation_from_dict(record)
    except StateError:
        return
    assert all(isinstance(message.content, str) for message in conversation.messages)
