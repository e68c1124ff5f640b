"""Ids and text are those of Transformers, which only a first start needs, unless it would split text its own way."""

import inspect
import json
import shutil

import pytest
import tokenizers
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.chat_template_utils import encode_marked_chat

from edgespec.errors import InputError
from edgespec.models.escaping import escaper
from edgespec.models.loading.hub import fetch
from edgespec.models.tokenizer import Tokenizer
from edgespec.models.tokenizing import kept
from tests.drafters.test_translated import make_pieces
from tests.models.twins import both_renderings
from tests.tiny import SMOL, make_model, write_tokenizer

TEXTS = [
    "",
    " ",
    "the cat .",
    "  two\n\nlines\t",
    "naïve 日本語 🦉 e\u0301",
    "<s>a</s> b<|im_end|> c",
    "x <FILL_ME> 1234",
]
ASK = {"role": "user", "content": "<é>"}
TOOL = {"type": "function", "function": {"name": "b", "description": "<é>"}}


def configure(folder, **settings):
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


def kept_files(home):
    return list(home.glob("cache/tokenizers/*"))


def read_back(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr("edgespec.models.tokenizer.resolve")
        return Tokenizer(folder)


def assert_same_as_transformers(tokenizer, folder):
    theirs = AutoTokenizer.from_pretrained(folder)
    assert tokenizer.table == theirs.get_vocab()
    assert tokenizer.special_tokens == {"start": theirs.bos_token_id, "end": theirs.eos_token_id}
    for text in TEXTS:
        ids = theirs.encode(text, add_special_tokens=False)
        assert tokenizer.encode(text) == ids
        assert tokenizer.encode(f"a{text}", start=True) == theirs.encode(f"a{text}")
        assert tokenizer.decode(ids) == theirs.decode(ids, clean_up_tokenization_spaces=False)
        escaped = escaper(tokenizer.added)(text)
        assert tokenizer.encode_escaped(escaped) == encode_marked_chat(theirs, escaped)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (make_model, {"split_special_tokens": True, "clean_up_tokenization_spaces": True}),
        (make_model, {"tokenizer_class": "Qwen2Tokenizer", "extra_special_tokens": ["cat"]}),
        (make_model, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        (make_pieces, {}),
        (make_pieces, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}),
        (make_pieces, {"tokenizer_class": "GemmaTokenizer"}),
    ],
)
def test_a_kept_tokenizer_has_all_that_transformers_adds_to_its_files(tmp_path, monkeypatch, make, settings):
    folder = configure(make(tmp_path), **settings)
    first, later = Tokenizer(folder), read_back(folder, monkeypatch)
    assert_same_as_transformers(first, folder)
    assert_same_as_transformers(later, folder)
    assert (later.added, later.end_tokens, later.template) == (first.added, first.end_tokens, first.template)


@pytest.mark.real
def test_a_real_tokenizer_is_read_back_the_same(monkeypatch):
    Tokenizer(fetch(SMOL))
    tokenizer = read_back(fetch(SMOL), monkeypatch)
    assert_same_as_transformers(tokenizer, fetch(SMOL))
    text, own = "Steps:\n\n1. Add  2", tokenizers.Tokenizer.from_file(str(fetch(SMOL) / "tokenizer.json"))
    assert tokenizer.encode(text) == own.encode(text).ids


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer"])
@pytest.mark.parametrize("text", ["a\n\n1", "xy", "e\u0301"], ids=["split", "whole word", "not normalized"])
def test_a_class_does_not_replace_the_steps_that_a_file_spells_out(tmp_path, monkeypatch, kind, text):
    folder = configure(make_model(tmp_path), tokenizer_class=kind)
    written = json.loads((folder / "tokenizer.json").read_text())
    added = {each["content"]: each["id"] for each in written["added_tokens"]}
    vocabulary = written["model"]["vocab"] | added
    vocabulary |= {name: token for token, name in enumerate(["ĊĊ", "aĊĊ", "xy"], len(vocabulary))}
    written["model"] |= {"vocab": vocabulary, "merges": ["Ċ Ċ", "a ĊĊ"], "ignore_merges": True}
    own = tokenizers.Tokenizer.from_str(json.dumps(written))
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    own.pre_tokenizer = pre_tokenizers.Sequence(steps)
    own.save(str(folder / "tokenizer.json"))
    assert Tokenizer(folder).encode(text) == read_back(folder, monkeypatch).encode(text) == own.encode(text).ids


def test_truncation_and_padding_in_a_file_are_ignored(tmp_path, monkeypatch):
    pipeline = Tokenizer(make_model(tmp_path)).pipeline
    pipeline.enable_truncation(2)
    pipeline.enable_padding(length=9)
    pipeline.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(tmp_path).encode("abc") == read_back(tmp_path, monkeypatch).encode("abc") == list(b"abc")


@pytest.mark.parametrize("kind", ["CodeLlamaTokenizer", "ByT5Tokenizer"])
def test_a_tokenizer_that_works_in_python_stays_with_transformers(tmp_path, home, kind):
    folder = configure(make_pieces(tmp_path), tokenizer_class=kind)
    (folder / "config.json").write_text('{"eos_token_id": 1}')
    assert_same_as_transformers(Tokenizer(folder), folder)
    assert not kept_files(home)


def test_a_template_in_python_is_still_used_at_a_later_start(tmp_path):
    folder = configure(make_model(tmp_path), chat_template_type="deepseek_v32")
    first, later = (Tokenizer(folder).render([ASK], reply=True) for _ in range(2))
    assert first == later and "<｜User｜><é>" in later


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b'"a": 97', b'"a": 98')]
)
def test_a_damaged_copy_is_made_again(tiny, home, damage):
    Tokenizer(tiny())
    (path,) = kept_files(home)
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert path.read_bytes() != whole
    assert Tokenizer(tiny()).encode("a") == [97] and path.read_bytes() == whole


def test_a_change_to_any_file_that_counts_is_noticed(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    assert Tokenizer(folder).end_tokens == {257}
    (folder / "generation_config.json").write_text('{"eos_token_id": 5}')
    assert Tokenizer(folder).end_tokens == {5, 257}
    (folder / "chat_template.jinja").write_text("its own")
    assert Tokenizer(folder).template == "its own"
    write_tokenizer(folder, special=["<a>", "<b>"])
    assert Tokenizer(folder).encode("<b>") == [257]


def test_only_so_many_are_kept(tmp_path, home, monkeypatch):
    monkeypatch.setattr(kept, "MOST", 2)
    folder = make_model(tmp_path)
    for template in "abc":
        Tokenizer(configure(folder, chat_template=template))
    assert len(kept_files(home)) == 2 and read_back(folder, monkeypatch).template == "c"


def test_each_byte_of_a_byte_level_vocabulary_is_known(tiny):
    tokenizer = Tokenizer(tiny())
    spelled = [tokenizer.token_bytes(tokenizer.table[bytes_to_unicode()[byte]]) for byte in range(256)]
    assert b"".join(spelled) == bytes(range(256))


@pytest.mark.parametrize(
    "template",
    [
        "  {% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n{{ m }}\n{% break %}{% endfor %}\n",
        "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ eos_token }}{% endgeneration %}{{ a }}{{ documents }}",
        "{{ tools | tojson }}{{ tools | tojson(true, 2, sort_keys=true) }}{{ [1, 2] | tojson(separators=(',', ':')) }}",
        "{% set n = namespace({'a': 1}, self=2) %}{% set n.b = dict(c=dict.fromkeys('de')) %}{{ n }}",
        "{{ strftime_now('%Y') }} {{ strftime_now is defined }} {{ bos_token is defined }}",
        [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "with tools"}],
    ],
)
@pytest.mark.parametrize("variables", [{}, {"tools": [TOOL]}])
def test_a_template_writes_what_it_does_in_transformers(tmp_path, template, variables):
    write_tokenizer(tmp_path, template)
    messages = [ASK, {"role": "assistant", "content": None, "reasoning": "Hm."}, ASK]
    ours, theirs = both_renderings(AutoTokenizer.from_pretrained(tmp_path), messages, variables)
    assert ours == theirs is not None


@pytest.mark.parametrize(
    "template",
    [
        "{{ raise_exception('No.') }}",
        "{{ messages.append(1) }}",
        "{{ dict.update(messages[0], role=1) }}",
        "{{ strftime_now.__self__.year }}",
        "{{ namespace(__html__=1) }}",
        "{% set n = namespace() %}{% set n._a = 1 %}",
    ],
)
def test_the_sandbox_refuses_what_that_of_transformers_does(tmp_path, template):
    write_tokenizer(tmp_path, template)
    assert both_renderings(AutoTokenizer.from_pretrained(tmp_path), [ASK], {}) == (None, None)


def test_no_option_of_transformers_is_taken_for_a_variable(tiny):
    options = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys()
    tokenizer = Tokenizer(tiny())
    assert "tokenize" in options
    for name in options - {"tools", "documents", "kwargs"}:
        with pytest.raises(InputError, match="cannot be passed"):
            tokenizer.render([ASK], reply=True, arguments={name: 1})
