import json

import pytest

from tests.chat.test_long_files import FACTS, SHORT_LOG
from tests.cli.conftest import ENDLESS, assert_refused


@pytest.fixture
def flags(model, hub, tmp_path):
    (tmp_path / "log.txt").write_text(SHORT_LOG.text)
    return "-m", model, "--context", 1024, "--max-tokens", 2, *ENDLESS, "-f", "log.txt"


def test_generate_says_which_passages_it_had_and_prints_them(edgespec, flags):
    result = edgespec("generate", *flags, "--json", "--passages", "lighthouse?")
    assert {"file": "log.txt", "place": "Page 7", "text": FACTS[7]} in json.loads(result.out)["excerpts"]["passages"]
    assert f"log.txt, Page 7\n{FACTS[7]}" in result.err
    assert "saw only a part of the file log.txt" in result.err and "--whole reads all" in result.err
    assert_refused(edgespec("generate", *flags, "--raw", "--whole"), "--raw cannot be used with --whole")


def test_a_chat_prints_passages_and_answers_again_from_the_whole(edgespec, flags):
    said = edgespec("chat", *flags, stdin="/passages\nlighthouse?\n/passages #2\n/whole\n").err
    steps = ["had no passages", "log.txt: Page 6; Page 7; Page 8", FACTS[7], "read all of the file log.txt in parts"]
    assert sorted(steps, key=said.index) == steps
