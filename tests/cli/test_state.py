import json
import subprocess
import sys

from edgespec import import_conversations
from tests.chat.test_importing import ANSWER, CHATGPT, TURNS
from tests.cli.conftest import assert_refused


def test_a_state_file_is_described_with_its_damage(edgespec, answer, model, tmp_path):
    reply = answer("Hi", "--save", "a", "--draft", "none")
    described = json.loads(edgespec("state", "a", "--json").out)
    assert (described["model"], described["messages"], described["damaged"]) == (str(model), 2, False)
    assert described["tokens"] == reply["stats"]["prompt_tokens"] + 8
    data = (tmp_path / "a").read_bytes()
    (tmp_path / "a").write_bytes(data[: len(data) // 2])
    assert "damaged" in edgespec("state", "a").out
    assert json.loads(edgespec("state", "a", "--to", "json").out)["messages"][1]["content"] == reply["text"]
    (tmp_path / "a").write_bytes(data[:40])
    assert_refused(edgespec("state", "a"), "cut off")


def test_a_sequence_is_described_and_converted_without_mlx(answer):
    answer("Once upon", "--raw", "--save", "a")
    script = """
import sys
from edgespec.cli.main import run
assert run(["state", "a"]) == run(["state", "a", "--to", "markdown"]) == 0 and "mlx" not in sys.modules
"""
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    assert b"sequence" in printed and b"Once upon" in printed


def test_a_pipe_gets_utf_8_in_any_locale(start, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (tmp_path / "in").write_text(json.dumps(CHATGPT))
    assert json.load(start("state", "in", "--to", "json").stdout)["messages"][-1]["content"] == ANSWER


def test_another_programs_export_is_listed_and_converted(edgespec, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps([CHATGPT, CHATGPT | {"title": "Second"}]))
    listed = edgespec("state", "in.json")
    assert listed.out.splitlines()[2].split() == ["2", "2", "Second"] and "Skipped images" in listed.err
    assert edgespec("state", "in.json", "--to", "markdown").out.count(ANSWER) == 2
    for name, flags, count in (("a.json", [], 2), ("a.jsonl", [], 2), ("a.edgespec", ["--chat", 2], 1)):
        assert edgespec("state", "in.json", "-o", name, *flags).status == 0
        converted, _ = import_conversations(tmp_path / name)
        assert ([chat.messages for chat in converted], converted[-1].title) == ([TURNS] * count, "Second")
    for flags, cause in (
        (["-o", "in.json"], "another name"),
        (["-o", "b.edgespec"], "--chat"),
        (["--chat", 3], "1 to 2"),
    ):
        result = edgespec("state", "in.json", *flags)
        assert result.status == 2 and cause in result.err
