from edgespec.models.tokenizer import Tokenizer
from tests.drafters.test_translated import make_pieces


def test_the_bytes_of_sentencepiece_s_tokens_keep_spaces_and_parts_of_characters(tmp_path):
    tokenizer = Tokenizer(make_pieces(tmp_path))
    spelled = [tokenizer.token_bytes(token) for token in tokenizer.encode("the é")]
    assert spelled == [b" the", b" ", b"\xc3", b"\xa9"]
