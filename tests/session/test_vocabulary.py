"""The vocabulary that llguidance is given for calls of tools."""

from llguidance import LLMatcher

from edgespec.models.tokenizer import Tokenizer
from edgespec.session.grammars import vocabulary_of
from tests.tiny import SPECIAL, TEMPLATE, make_model, write_tokenizer


def test_a_byte_level_vocabulary_is_as_llguidance_reads_it_and_padding_is_no_text(tmp_path):
    write_tokenizer(make_model(tmp_path, "llama"), TEMPLATE, [*SPECIAL, "<é>"])
    tokenizer, text = Tokenizer(tmp_path), "<é> 日本\n\x00"
    ours, own = (vocabulary_of(tokenizer, tokenizer.size + 2, marks_as_text=each) for each in (True, False))
    ids = [token for token in range(tokenizer.size) if token != 0xFF]  # which is llguidance's mark of a special token
    assert [ours.decode_bytes([token]) for token in ids] == [own.decode_bytes([token]) for token in ids]
    assert ours.tokenize_str(text) == own.tokenize_str(text, parse_special=True)
    allowed = LLMatcher(ours, "start: /.+/").compute_logit_bias()
    assert allowed[tokenizer.id_of("<é>")] and list(allowed[tokenizer.size :]) == [0, 0]
