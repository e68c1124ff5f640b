import json
import os
import signal
import socket
import subprocess
import sys

import pytest

import edgespec as library
from edgespec import Chat, Chunk, import_conversations
from edgespec.cli.prompts import Prompt
from tests.cli.conftest import ENDLESS, assert_refused
from tests.tiny import END, make_model, with_longrope

SHORT = {"max_tokens": 8, "logit_bias": {END: float("-inf")}}


@pytest.fixture(scope="module")
def session(model):
    with library.load(model, draft="none") as session:
        yield session


def test_only_the_answer_goes_to_standard_output(edgespec, model, session):
    result = edgespec("generate", "Hi", "-m", model, "--max-tokens", 8, *ENDLESS, "--draft", model, "--draft-tokens", 3)
    assert (result.status, result.out) == (0, session.chat().send("Hi", **SHORT).text + "\n")
    assert "tokens/s" in result.err and "acceptance 100%" in result.err
    assert library.default_model() == str(model)


def test_flags_reach_the_library_in_mlx_lms_spelling_too(answer, session):
    flags = "--prompt Hi --system-prompt Brief --temp 0.9 --top-k 40 --seed 5 --repetition-penalty 1.3 --logprobs 2"
    settings = {"temperature": 0.9, "top_k": 40, "seed": 5, "repetition_penalty": 1.3}
    expected = session.chat(system="Brief").send("Hi", **settings, **SHORT)
    reply = answer(*flags.split(), "--draft-model", "ngram", "--num-draft-tokens", 2)
    assert (reply["tokens"], reply["seed"], len(reply["logprobs"])) == (expected.tokens, 5, 8)
    stopped = answer(*flags.split(), "--stop-tokens", "{},{}".format(*expected.tokens[2:4]))
    assert (stopped["tokens"], stopped["finish_reason"]) == (expected.tokens[:4], "stop")


@pytest.mark.parametrize(
    ("arguments", "stdin"),
    [
        ([], "Sum up:\n\nnaïve\n"),
        (["-"], "Sum up:\r\n\r\nnaïve\r\n".encode("utf-16")),
        (["naïve"], "Sum up:\n".encode("utf-8-sig")),
        (["-", "--prompt", "naïve"], "Sum up:"),
    ],
)
def test_standard_input_is_the_prompt_or_goes_before_it(answer, session, arguments, stdin):
    assert answer(*arguments, stdin=stdin)["tokens"] == session.chat().send("Sum up:\n\nnaïve", **SHORT).tokens


def test_a_socket_that_a_parent_leaves_idle_is_not_waited_for(edgespec, model):
    ours, parents = socket.socketpair()
    with ours, parents, ours.makefile() as stdin:
        result = edgespec("generate", "Hi", "-m", model, "--max-tokens", 2, "--quiet", stdin=stdin)
    assert result.status == 0 and "left unread" in result.err


@pytest.mark.parametrize("arguments", [["naïve"], ["", "--file", "notes.txt"]])
def test_a_slow_command_s_text_is_waited_for(answer, tmp_path, monkeypatch, arguments):
    (tmp_path / "notes.txt").write_text("Some notes")
    command = ["bash", "-c", "read -t 30 && echo Sum up:"]  # speaks only once it is waited for
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as slow:

        def remark(sentence, **_):
            if sentence.startswith("Waiting for the piped text"):
                print(file=slow.stdin, flush=True)

        monkeypatch.setattr("edgespec.cli.terminal.remark", remark)
        reply = answer(*arguments, stdin=slow.stdout)
    expected = answer(*arguments, stdin="Sum up:")
    assert reply["tokens"] == expected["tokens"]
    assert reply["stats"]["prompt_tokens"] == expected["stats"]["prompt_tokens"]


def test_a_split_model_refuses_piped_text_that_comes_while_it_loads(monkeypatch):
    reader, writer = os.pipe()
    with os.fdopen(reader) as stdin, os.fdopen(writer, "w") as slow:
        monkeypatch.setattr(sys, "stdin", stdin)
        prompt = Prompt(["Sum up."], raw=False, distributed=True)
        print("Some notes", file=slow, flush=True)
        with pytest.raises(library.InputError, match="never closes"):
            prompt.text()


def test_a_standard_input_that_nohup_made_unreadable_is_empty(answer):
    with os.fdopen(os.open(os.devnull, os.O_WRONLY)) as stdin:
        assert answer("Hi", stdin=stdin)["tokens"] == answer("Hi")["tokens"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "prompt is empty"),
        ([" \n"], "prompt is empty"),
        (["x" * 50_001], "50,000"),
        (["\udcff"], "Unicode"),
        (["Hi", "--temp", "nan"], "temperature"),
        (["Hi", "--top-p", "2"], "top_p"),
        (["Hi", "--logit-bias", "5"], "--logit-bias"),
        (["Hi", "--stop-tokens", "a"], "--stop-tokens"),
        (["Hi", "--bits", "7"], "3, 4, 5, 6 or 8"),
        (["Hi", "--context", "0"], "context must be"),
        (["Hi", "--beams", "0", "-m", "./absent"], "beams must be"),
        (["Hi", "-m", "./no/such/model"], "no/such/model"),
        (["Hi", "-m", "."], "config.json"),
        (["Hi", "--save", "no/folder/a"], "no/folder"),
        (["Hi", "--resume", "absent"], "absent"),
        (["Hi", "--input", "a"], "--input"),
        (["Hi", "--raw", "--system", "S"], "--raw"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_input_is_refused_with_its_cause(edgespec, model, arguments, cause):
    assert_refused(edgespec("generate", "-m", model, *arguments), cause)


def test_beams_print_the_best_of_several(answer, session):
    found, expected = answer("Hi", "--beams", 3), session.beam_search("Hi", beams=3, **SHORT)
    assert [beam["tokens"] for beam in found["beams"]] == [beam.tokens for beam in expected]
    assert found["text"] == expected[0].text


def test_control_characters_are_spelled_out_on_a_terminal_only(edgespec, model, monkeypatch):
    arguments = ("generate", "Hi", "-m", model, "--max-tokens", 2, "--logit-bias", "27=99")
    assert edgespec(*arguments).out == "\x1b\x1b\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert edgespec(*arguments).out == "\\x1b\\x1b\n"
    assert "\x1b" not in edgespec("state", "\x1b]0;title\a").err


REQUESTS = [
    {"prompt": "naïve\u2028日本語", "max_tokens": 5},
    {"messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}], "temperature": 1, "seed": 3},
    {"prompt": "Bye", "max_tokens": 1, "stop": None},
]


@pytest.mark.parametrize(("encoding", "gap"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")])
def test_input_lines_are_answered_in_order_however_they_were_saved(edgespec, model, session, tmp_path, encoding, gap):
    data = gap.join(json.dumps(request, ensure_ascii=False) for request in REQUESTS).encode(encoding)
    (tmp_path / "in").write_bytes(data)
    for source in ("in", "-"):
        result = edgespec("generate", "-m", model, "--input", source, "--max-tokens", 8, *ENDLESS, stdin=data)
        expected = [reply.tokens for reply in session.generate(REQUESTS, **SHORT)]
        assert [json.loads(line)["tokens"] for line in result.out.splitlines()] == expected


@pytest.mark.parametrize(
    "line",
    [
        *('{"prompt": ', "[1]", "{}", '{"prompt": 1}', '{"prompt": "a", "top_p": 2}', '{"prompt": "a", "tmp": 1}'),
        *('{"messages": 1}', '{"messages": []}', '{"messages": [{"role": "robot", "content": "a"}]}'),
    ],
)
def test_a_bad_input_line_is_named_before_any_is_answered(edgespec, model, line):
    assert_refused(edgespec("generate", "-m", model, "--input", "-", stdin=f'{{"prompt": "a"}}\n\n{line}'), "Line 3")


def test_a_whole_number_may_be_written_with_a_point(answer):
    assert len(answer("--input", "-", stdin='{"prompt": "a", "max_tokens": 2.0}')["tokens"]) == 2


def test_an_input_line_that_the_model_refuses_is_named_and_the_others_are_answered(edgespec, model):
    lines = "\n\n".join(json.dumps({"prompt": prompt}) for prompt in ("a", "b" * 50_001, "c"))
    result = edgespec("generate", "-m", model, "--input", "-", "--max-tokens", 2, stdin=lines)
    first, refused, last = map(json.loads, result.out.splitlines())
    assert result.status == 2 and "Line 3" in result.err
    assert first["tokens"] and last["tokens"]
    assert refused["line"] == 3 and "context holds 50,000" in refused["error"]


def test_a_resumed_chat_has_its_model_and_settings_and_reads_only_the_new_message(edgespec, answer, model, tmp_path):
    first = answer("Hi", "--bits", 8, "--kv-bits", 8, "--temp", 1, "--seed", 4, "--system", "S", "--save", "a")
    library.set_default_model(str(make_model(tmp_path / "other", seed=1)))
    second = json.loads(edgespec("generate", "More", "--resume", "a", "--json").out)
    with library.load(model, bits=8, kv_bits=8) as session:
        chat = session.chat(system="S", temperature=1, seed=4, **SHORT)
        assert [first["tokens"], second["tokens"]] == [chat.send(text).tokens for text in ("Hi", "More")]
    assert second["stats"]["cached_tokens"] >= first["stats"]["prompt_tokens"] + 7
    other = edgespec("generate", "More", "--resume", "a", "-m", "other")
    assert other.status == 0 and "read again" in other.err


@pytest.mark.parametrize("flags", [[], ["--raw"]], ids=["chat", "raw"])
def test_resuming_with_no_prompt_carries_on_a_reply_that_was_cut_short(answer, flags):
    flags = ["Hi", *flags, "--temp", 1, "--seed", 2, "--bits", 8, "--logit-bias", "65=6", "--logit-bias", "66=6"]
    begun = answer(*flags, "--save", "a")
    rest = answer("--resume", "a", *flags[-4:])
    assert begun["tokens"] + rest["tokens"] == answer(*flags, "--max-tokens", 16)["tokens"]
    assert rest["stats"]["cached_tokens"] > 0


@pytest.mark.parametrize("flags", [[], ["--raw"]], ids=["chat", "raw"])
def test_a_reply_is_resumed_with_the_context_that_chose_its_rope(answer, tmp_path, flags):
    phi = with_longrope(tmp_path / "phi", "phi3", 2, 9)
    flags = ["Hi", *flags, "-m", phi, "--context", 200]
    begun, rest = answer(*flags, "--save", "a"), answer("--resume", "a", "-m", phi)
    assert begun["tokens"] + rest["tokens"] == answer(*flags, "--max-tokens", 16)["tokens"]
    assert rest["stats"]["cached_tokens"] > 0


@pytest.mark.parametrize("flags", [["--frequency-penalty", 1.5], ["--top-p", 0.95, "--top-p-decay", 0.8]])
def test_raw_text_that_is_resumed_twice_keeps_its_penalties_and_its_decay(answer, flags):
    flags = ["abab", "--raw", "--seed", 2, *flags, "--logit-bias", "97=3", "--logit-bias", "98=3"]
    parts = [answer(*flags, "--save", "a"), *(answer("--resume", "a", "--save", "a", *flags[-4:]) for _ in "12")]
    assert [token for part in parts for token in part["tokens"]] == answer(*flags, "--max-tokens", 24)["tokens"]


def test_where_caches_do_not_fit_the_text_is_saved_and_where_nothing_does_it_is_printed(
    edgespec, model, session, monkeypatch, tmp_path
):
    def fsync(descriptor):
        if os.fstat(descriptor).st_size > room:
            raise OSError(28, "No space left on device")

    text = session.chat().send("Hi", **SHORT).text
    monkeypatch.setattr(os, "fsync", fsync)
    for room, status, said in ((5000, 0, "only the text"), (0, 1, "No space left")):  # noqa: B007
        result = edgespec("generate", "Hi", "-m", model, "--max-tokens", 8, *ENDLESS, "--save", "a")
        assert (result.status, result.out) == (status, text + "\n") and said in result.err
        assert import_conversations(tmp_path / "a")[0][0].messages[-1].content == text


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), ("closed pipe", 0)])
def test_an_interrupted_reply_is_saved(start, model, tmp_path, ending, status):
    process = start("generate", "Hi", "-m", model, "--logit-bias", "65=99", "--save", "a")
    shown = process.stdout.read(5)
    if status:
        process.send_signal(ending)
        shown += process.stdout.read()
    process.stdout.close()
    assert len(process.stderr.read().splitlines()) <= (2 if status else 0)
    assert process.wait() == status
    reply = import_conversations(tmp_path / "a")[0][0].messages[-1]
    assert reply.finish_reason == "cancelled" and reply.content.startswith(shown.decode().strip())


def test_a_reply_ends_where_the_context_does(answer):
    reply = answer("Hi", "--context", 30, "--max-tokens", 99)
    assert reply["finish_reason"] == "length"
    assert reply["stats"]["prompt_tokens"] + reply["stats"]["generated_tokens"] == 30


def test_a_pause_for_memory_leaves_no_mark_in_the_answer(edgespec, model, monkeypatch):
    command, stream = ("generate", "Hi", "-m", model, "--max-tokens", 8, *ENDLESS), Chat.stream
    unbroken = edgespec(*command).out

    def with_pauses(*arguments, **options):
        for chunk in stream(*arguments, **options):
            yield Chunk(stats=chunk.stats, prompt_read=1)
            yield chunk

    monkeypatch.setattr(Chat, "stream", with_pauses)
    assert edgespec(*command).out == unbroken != "\n"
