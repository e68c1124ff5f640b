import json

import pytest

from tests.tiny import make_model

TEXT = "Hello, wörld 🙂"


def test_text_goes_to_ids_and_back_in_either_spelling(rig):
    ids = rig.session.encode(TEXT)
    for field in ("content", "prompt"):
        assert rig.answer("/tokenize", {field: TEXT}) == {"tokens": ids, "count": len(ids), "max_model_len": 8192}
        assert rig.answer("/tokenize", {field: ""})["tokens"] == []
        assert rig.answer("/v1/detokenize", {"tokens": ids})[field] == TEXT
    pieces = [token["piece"] for token in rig.answer("/tokenize", {"content": TEXT, "with_pieces": True})["tokens"]]
    assert b"".join(piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces) == TEXT.encode()


def test_the_start_token_is_added_as_each_server_would(new_rig, tmp_path):
    file = make_model(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    start = tokenizer["added_tokens"][0]
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "start", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
        "pair": [],
        "special_tokens": {"start": {"id": "start", "ids": [start["id"]], "tokens": [start["content"]]}},
    }
    file.write_text(json.dumps(tokenizer))
    rig = new_rig(tmp_path)
    bodies = [{"content": "a"}, {"prompt": "a", "add_special_tokens": False}]
    bodies += [{"content": "a", "add_special": True}, {"prompt": "a"}]
    assert [rig.answer("/tokenize", body)["tokens"][:-1] for body in bodies] == [[], [], [start["id"]], [start["id"]]]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/tokenize", {"messages": []}, "count_tokens"),
        ("/tokenize", {"content": 7}, "content"),
        ("/detokenize", {"tokens": ["a"]}, "tokens[0]"),
        ("/detokenize", {"tokens": [10**30]}, "not a token id"),
        ("/detokenize", {"tokens": [-1]}, "-1"),
    ],
)
def test_bad_input_is_named(rig, route, body, cause):
    refusal = rig.call(route, body)
    assert refusal.status == 400
    assert cause in refusal.json["error"]["message"]
