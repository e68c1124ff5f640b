"""What one session computed serves the next, from disk, and changes no token."""

import fcntl
import os
import random
import shutil
import stat
import subprocess
import sys
import threading
from types import SimpleNamespace

import mlx.core as mx
import pytest

import edgespec
from edgespec import InputError
from edgespec.models import memory
from edgespec.models.model import Model
from edgespec.session.saving import prefix_folder, stored_prefix
from edgespec.session.saving.state_file import read_state
from edgespec.session.scheduling import disk_writer
from edgespec.session.scheduling.disk_writer import PendingWrite
from tests.chat.test_pictures import ONE, TWO, asking
from tests.drafters.test_translated import make_twin
from tests.mlx_kernels.exact.conftest import small, uneven  # noqa: F401
from tests.oracle.harness import FIXTURES, Case
from tests.seeing import make_seeing_model
from tests.session.test_scheduler import passes_of
from tests.tiny import END

SETTINGS = {"max_tokens": 4, "temperature": 1, "seed": 3, "logit_bias": {END: -100}, "logprobs": 0}
ROW = 512  # bytes, in the tiny llama


def letters(count, seed=0):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz", k=count))


HEAD = letters(150)
SYSTEM = HEAD[:120]


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    monkeypatch.setattr(stored_prefix, "_SEGMENT_ROWS", 100)  # which no page ends at


@pytest.fixture
def folder(home):
    return home / "cache" / "prefixes"


@pytest.fixture
def held_writes(monkeypatch):
    """No write goes on until this event is set."""
    released, write = threading.Event(), PendingWrite.write
    monkeypatch.setattr(PendingWrite, "write", lambda *given: released.wait(60) and write(*given))
    yield released
    released.set()


def run(model, *requests, raw=True, system=None, scope="", **options):
    """The replies of a session of its own, as after a restart."""
    with edgespec.load(model, **{"draft": "none", "disk_cache_gb": 1} | options) as session:
        return [session.submit(each, raw=raw, system=system, scope=scope, **SETTINGS).result() for each in requests]


def cached(model, *requests, **options):
    """The rows that each request found cached. Its tokens and exact logprobs must be those without any cache."""
    replies = run(model, *requests, **options)
    plain = run(model, *requests, **options | {"disk_cache_gb": None, "prefix_cache_bytes": 0})
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in plain]
    assert all(one.logprobs == other.logprobs for one, other in zip(replies, plain, strict=True) if one.stats.exact)
    return [reply.stats.cached_tokens for reply in replies]


def sizes(folder):
    return {file.name: file.stat().st_size for file in folder.iterdir()}


def segments(folder):
    """Most recently used first, which within a prompt is their order."""
    files = sorted(folder.iterdir(), key=lambda file: -file.stat().st_mtime_ns)
    return [file for file in files if "content" in read_state(file, prefix=True).record]


@pytest.mark.parametrize("options", [{}, {"kv_bits": 8}, {"dtype": mx.bfloat16}], ids=str)
def test_a_full_cache_serves_any_start_of_a_prompt(tiny, either_backend, options):
    options = options.copy()
    model = tiny(dtype=options.pop("dtype")) if "dtype" in options else tiny()
    run(model, HEAD, **options)
    prompts = [HEAD, HEAD[:70] + HEAD[:60].upper(), HEAD[:70] + HEAD[:50].upper() + "!", HEAD[:130] + "?"]
    assert cached(model, *prompts[:2], **options) == [149, 70]
    assert cached(model, *prompts[2:], **options) == [120, 130]  # the second adds to 70 rows from memory


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5", "mamba2"])
def test_windows_and_recurrent_layers_go_on_from_the_nearest_checkpoint(tiny, either_backend, kind):
    options = {"raw": False, "system": SYSTEM, "prefix_cache_bytes": 0}
    (first,) = run(tiny(kind), "How far is it to the nearest port?", **options)
    same, other = cached(tiny(kind), "How far is it to the nearest port?", "How far to go?", **options)
    assert first.stats.prompt_tokens - 16 <= same
    assert len(SYSTEM) < other < len(SYSTEM) + 20


def test_a_checkpoint_is_made_where_two_prompts_were_seen_to_part(tiny):
    found = [cached(tiny("qwen3_5"), HEAD[:130] + end * 30)[0] for end in "123"]
    assert found == [0, 0, 130]


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "gemma3"])
def test_a_picture_is_matched_by_its_content(tmp_path, family):
    model, options = make_seeing_model(tmp_path, family), {"raw": False, "prefix_cache_bytes": 0}
    one, two = ({"messages": [asking(HEAD[:30], picture, HEAD[:40])]} for picture in (ONE, TWO))
    (first,) = run(model, one, **options)
    same, other = cached(model, one, two, **options)
    assert same >= first.stats.prompt_tokens - 16
    assert other < 50


def test_pinned_chunks_come_back_with_the_same_bits(small, uneven, monkeypatch):  # noqa: F811
    monkeypatch.setenv("EDGESPEC_BACKEND", "mlx")
    monkeypatch.setattr(Model, "prompt_step", 8)

    def reply(prompt, **options):
        with edgespec.load(small(), exact=True, draft="none", **options) as session:
            return session.sequence(prompt, max_tokens=12, logprobs=0).run()

    longer = [*range(29), *reply(range(29), disk_cache_gb=1).tokens, 1]
    again = reply(longer, disk_cache_gb=1)
    assert (again.stats.cached_tokens, again.logprobs) == (24, reply(longer).logprobs)


def test_a_pinned_chunk_is_never_put_together_from_two_prompts(tmp_path, uneven, monkeypatch):  # noqa: F811
    """A picture ends a chunk early, so the text before it has rounded otherwise than in a prompt that goes on."""
    monkeypatch.setenv("EDGESPEC_BACKEND", "mlx")
    monkeypatch.setattr(Model, "prompt_step", 32)
    model = make_seeing_model(tmp_path, dtype=mx.bfloat16)
    options = {"raw": False, "exact": True, "prefix_cache_bytes": 0}
    run(model, {"messages": [asking(HEAD[:28], ONE, "?")]}, HEAD[:100], **options)
    assert cached(model, HEAD[:100], **options) == [96]


@pytest.mark.parametrize("translated", [False, True])
def test_a_draft_model_does_not_read_the_prompt_again(tiny, tmp_path, either_backend, monkeypatch, translated):
    def rows_read(prompt):
        with edgespec.load(tiny(), draft=make_twin(tmp_path) if translated else tiny(), disk_cache_gb=1) as session:
            passes = passes_of(session, monkeypatch, session._engine.scheduler.drafters["model"].model.runner)
            share = session.submit(prompt, raw=True, draft_tokens=2, **SETTINGS).result().stats.drafters["model"]
        assert translated or share.accepted == share.drafted > 0
        return sum(map(sum, passes))

    assert rows_read(HEAD) >= len(HEAD)
    assert rows_read(HEAD) < 20
    assert rows_read(HEAD[:80] + "!") < 20


@pytest.mark.parametrize("name", ["eagle3-trained", "dflash-trained"])
@pytest.mark.parametrize("has_read", [True, False])
def test_a_trained_drafter_drafts_as_it_would_without_a_restart(tmp_path, name, has_read):
    case = Case(FIXTURES / name, "dense")
    text = [token for text in case.texts for token in text][:60]

    def draft(**options):
        with case.load(tmp_path, **options) as session:
            sequence = session.sequence(text, draft_tokens=4)
            sequence.propose()
            sequence.verify()
            sequence.accept(0)
            keys = sequence._handle.state.caches.drafts[session.drafters[0]].export()["0.keys"]
            return sequence.reply.stats.cached_tokens, keys

    with case.load(tmp_path, disk_cache_gb=1) as session:
        session.sequence(text[:40], max_tokens=2, draft_tokens=int(has_read)).run()
    (found, restored), (_, plain) = draft(disk_cache_gb=1), draft()
    assert found >= 40 and restored.shape == plain.shape
    assert mx.allclose(restored, plain, atol=1e-3)


@pytest.mark.parametrize("kind", ["llama", "gemma3"])
def test_a_turn_writes_only_its_new_rows(tiny, either_backend, folder, kind):
    model = tiny(kind, sliding_window=700) if kind == "gemma3" else tiny()
    run(model, text := letters(780))
    before = {file: (file.stat().st_ino, file.stat().st_size) for file in folder.iterdir()}
    assert cached(model, text + letters(40, 1))[0] >= 779
    after = {file: (file.stat().st_ino, file.stat().st_size) for file in folder.iterdir()}
    assert before.items() < after.items()
    added = sum(size for file, (_, size) in after.items() if file not in before)
    assert added < (50 if kind == "llama" else 200) * ROW  # one whole window would take 350


def test_a_drafters_unchanged_rows_are_not_written_again(tiny, folder):
    with edgespec.load(tiny(), draft=tiny(), disk_cache_gb=1) as session:
        chat = session.chat(draft_tokens=2, **SETTINGS)
        for seed in range(4):
            chat.send(letters(150, seed))
        rows = chat.context_tokens
    assert 2 * rows * ROW * 0.95 < sum(sizes(folder).values()) < 2.8 * rows * ROW  # whole copies would make it 3.5


def test_scopes_and_weights_stay_apart(tiny):
    run(tiny(), HEAD, scope="one")
    for options in ({"scope": "two"}, {"scope": "one", "bits": 8}, {"scope": "one", "kv_bits": 8}):
        assert run(tiny(), HEAD, **options)[0].stats.cached_tokens == 0
    assert run(tiny(seed=1), HEAD, scope="one")[0].stats.cached_tokens == 0
    assert run(tiny(), HEAD, scope="one")[0].stats.cached_tokens == 149


@pytest.mark.parametrize("sent", [None, HEAD[:60]])
def test_what_was_only_typed_never_reaches_the_disk(tiny, folder, sent):
    with edgespec.load(tiny(), draft=tiny(), disk_cache_gb=1) as session:
        chat = session.chat(**SETTINGS)
        while chat.read_ahead(HEAD):
            pass
        chat.close()
        assert session.activity.prefix_cache_bytes
        if sent is None:
            session.close()
            assert not folder.exists()
            return
        reply = session.chat(draft_tokens=2, **SETTINGS).send(sent)
    assert reply.stats.cached_tokens > 50
    rows = reply.stats.prompt_tokens + len(reply.tokens)
    assert sum(len(read_state(file, prefix=True).record["content"]) for file in segments(folder)) < rows
    stored = [each for file in folder.iterdir() for each in read_state(file, prefix=True).sections.values()]
    assert sum(each.size for each in stored) <= 2 * rows * ROW  # the target's and the draft model's


def test_nothing_is_written_unless_asked_and_then_only_for_the_user(tiny, folder):
    for off in (None, 0):
        run(tiny(), HEAD, disk_cache_gb=off)
    assert not folder.exists()
    folder.mkdir(0o755, parents=True)
    run(tiny(), HEAD)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]


@pytest.mark.parametrize("wrong", [-1, "2", float("nan"), float("inf")])
def test_a_cap_that_is_no_size_is_refused(wrong):
    with pytest.raises(InputError, match="disk_cache_gb must be a number"):
        edgespec.load("./absent", disk_cache_gb=wrong)


def test_models_share_the_cap_and_the_least_recently_used_goes_first(tiny, folder):
    options = {"disk_cache_gb": 230 * ROW / 1e9}  # for two prompts
    first, second, third = (letters(90, seed) for seed in range(3))
    for model, prompt in ((tiny(), first), (tiny(seed=1), second), (tiny(), first), (tiny(), third)):
        run(model, prompt, **options)
        assert sum(sizes(folder).values()) <= 230 * ROW
    assert [reply.stats.cached_tokens for reply in run(tiny(), first, third) + run(tiny(seed=1), second)] == [89, 89, 0]


def test_a_prompt_over_the_cap_keeps_its_start(tiny, folder, notices):
    run(tiny(), text := letters(350))
    assert cached(tiny(), text, text + "!", disk_cache_gb=230 * ROW / 1e9)[0] == 349
    assert cached(tiny(), text, disk_cache_gb=230 * ROW / 1e9) == [200]
    assert notices() == ["The cache on disk is limited by its cap, so a prompt is not kept there in full."]


def test_it_leaves_room_on_the_disk(tiny, folder, monkeypatch, notices):
    def usage(path):
        return SimpleNamespace(total=10**12, free=5 * 10**9 + 120 * ROW - sum(sizes(folder).values()))

    monkeypatch.setattr(prefix_folder.shutil, "disk_usage", usage)
    run(tiny(), HEAD)
    assert cached(tiny(), HEAD) == [100]
    assert ["the free space of the disk" in each for each in notices()] == [True]


def flip(file, place):
    data = bytearray(file.read_bytes())
    data[place] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "cut short": lambda file, other: file.write_bytes(file.read_bytes()[:-1]),
    "empty": lambda file, other: file.write_bytes(b""),
    "a bit of the text": lambda file, other: flip(file, 40),
    "a bit of the rows": lambda file, other: flip(file, -900),
    "other weights": lambda file, other: shutil.copy(other, file),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_unfit_file_is_dropped_with_one_line_and_written_again(tiny, folder, notices, damage):
    run(tiny(seed=1), HEAD)
    run(tiny(), HEAD)
    _, own, _, other = segments(folder)
    DAMAGE[damage](own, other)
    assert [cached(tiny(), HEAD), run(tiny(), HEAD)[0].stats.cached_tokens] == [[100], 149]
    (line,) = notices()
    assert own.name in line and ("other weights" in line) == (damage == "other weights")


def test_an_earlier_checkpoint_stands_in_for_a_damaged_one(tiny, folder, notices):
    options = {"raw": False, "system": SYSTEM}
    run(tiny("qwen3_5"), "How far is it to the nearest port?", **options)
    earliest, *later = sorted(folder.glob("*-mark.prefix"), key=lambda file: int(file.name.split("-")[1]))
    for file in later:
        flip(file, -1)
    (found,) = cached(tiny("qwen3_5"), "How far is it to the nearest port?", **options)
    assert len(SYSTEM) < found < len(SYSTEM) + 20
    assert len(notices()) == 1 and earliest.exists()


def test_a_checkpoint_whose_pieces_have_moved_costs_no_sound_file(tiny, folder, notices):
    """The longer prompt's mark refers to the shorter's, which is evicted and comes back without those pieces."""
    model, text = tiny("gemma3", sliding_window=700), letters(300)
    run(model, text, longer := text + letters(40, 1))
    (evicted,) = folder.glob("*-299-mark.prefix")
    evicted.unlink()
    with edgespec.load(model, draft="none", disk_cache_gb=1) as session:
        session.submit(text, raw=True, **SETTINGS | {"max_tokens": 30}).result()
    assert [cached(model, longer), cached(model, longer)] == [[299], [339]]
    assert not notices()


def test_a_folder_that_cannot_be_made_costs_one_line_and_no_reply(tiny, folder, notices):
    folder.parent.mkdir(exist_ok=True)
    folder.touch()
    assert cached(tiny(), HEAD, HEAD.upper()) == [0, 0]
    assert ["could not be written" in each for each in notices()] == [True]


def test_replies_go_on_while_a_write_waits_and_it_keeps_its_own_rows(tiny, either_backend, folder, held_writes):
    with edgespec.load(tiny(), draft="none", disk_cache_gb=1) as session:
        sequence = session.sequence(HEAD, **SETTINGS)
        sequence.run()
        sequence.restart(HEAD[:120] + HEAD[:60].upper(), **SETTINGS)  # over the rows that wait
        sequence.run()
        assert not folder.exists()
        held_writes.set()
    assert cached(tiny(), HEAD, HEAD[:120] + HEAD[:60].upper()) == [149, 179]


def test_a_pending_write_is_in_the_budget_and_is_waited_for_when_memory_is_short(tiny, held_writes):
    with edgespec.load(tiny(), draft="none", disk_cache_gb=1, prefix_cache_bytes=0) as session:
        session.submit(HEAD, raw=True, **SETTINGS).result()
        memory.release_freed_memory()
        held = memory.held_bytes()
        threading.Timer(0.05, held_writes.set).start()
        assert memory.make_room(held, lambda: len(HEAD) * ROW)
        assert run(tiny(), HEAD)[0].stats.cached_tokens == 149


def test_writes_that_pile_up_are_dropped_oldest_first(tiny, held_writes, monkeypatch, notices):
    monkeypatch.setattr(disk_writer, "_MOST_WAITING", 1)
    prompts = [letters(40, seed) for seed in range(4)]
    with edgespec.load(tiny(), draft="none", disk_cache_gb=1) as session:
        for prompt in prompts:
            session.submit(prompt, raw=True, **SETTINGS).result()
        held_writes.set()
    assert ["cannot keep up" in each for each in notices()] == [True]
    monkeypatch.setattr(PendingWrite, "write", lambda *given: None)
    assert [reply.stats.cached_tokens for reply in run(tiny(), *prompts[1:])] == [0, 0, 39]


def test_closing_keeps_what_was_read_of_a_prompt(tiny):
    with edgespec.load(tiny(), draft="none", disk_cache_gb=1) as session:
        read = next(iter(session.submit(text := letters(1500), raw=True, **SETTINGS))).prompt_read
    assert cached(tiny(), text[: read + 20]) == [read - 1]


KILLED = """
import os, signal, sys
import edgespec
from edgespec.session.saving import state_file

state_file._write_array = lambda file, array: file.flush() or os.kill(os.getpid(), signal.SIGKILL)
edgespec.load(sys.argv[1], draft="none", disk_cache_gb=1).submit(sys.argv[2], raw=True, max_tokens=1).result()
"""


def test_a_kill_in_a_write_leaves_it_usable(tiny, folder, notices):
    run(tiny(), HEAD[:90])
    assert subprocess.run([sys.executable, "-c", KILLED, tiny(), HEAD]).returncode == -9
    assert list(folder.glob("*.partial"))
    assert [cached(tiny(), HEAD), run(tiny(), HEAD)[0].stats.cached_tokens] == [[90], 149]
    assert not notices() and not list(folder.glob("*.partial"))


def test_two_sessions_share_it_at_once_within_the_cap(tiny, folder, notices):
    prompts = [HEAD[: 20 + 10 * seed] + letters(60, seed + 1) for seed in range(12)]
    options = {"draft": "none", "disk_cache_gb": 500 * ROW / 1e9, "prefix_cache_bytes": 0}
    with edgespec.load(tiny(), **options) as one, edgespec.load(tiny(), **options) as two:
        replies = [each.submit(prompt, raw=True, **SETTINGS).result() for prompt in prompts for each in (one, two)]
    plain = run(tiny(), *prompts, disk_cache_gb=None)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in plain for _ in range(2)]
    assert 300 * ROW < sum(sizes(folder).values()) <= 500 * ROW
    assert not notices()


AT_EXIT = """
import atexit, sys
import edgespec

session = edgespec.load(sys.argv[1], draft="none", disk_cache_gb=1)
atexit.register(session.close)
sequence = session.sequence(sys.argv[2], max_tokens=1)
sequence.propose()
sequence.accept()
"""


def test_a_session_that_is_closed_as_python_exits_keeps_its_rows(tiny):
    ended = subprocess.run([sys.executable, "-c", AT_EXIT, tiny(), HEAD], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert cached(tiny(), HEAD) == [149]


def test_a_child_that_is_forked_during_a_write_does_not_keep_the_lock(folder, monkeypatch):
    monkeypatch.setattr(prefix_folder, "_LOCK_SECONDS", 0)
    inherited, flock = [], fcntl.flock
    monkeypatch.setattr(fcntl, "flock", lambda file, how: inherited.append(os.dup(file)) or flock(file, how))
    try:
        for _ in range(2):
            with prefix_folder.writing_to(folder, 1):
                assert inherited
    finally:
        for descriptor in inherited:
            os.close(descriptor)


def test_files_that_are_not_its_own_are_never_deleted(tiny, folder, tmp_path):
    folder.parent.mkdir(exist_ok=True)
    folder.symlink_to(tmp_path)  # as to a larger disk
    others = {tmp_path / name for name in ("film.mkv.partial", "install.prefix", "notes.txt")}
    for file in others:
        file.write_bytes(bytes(300 * ROW))
    run(tiny(), HEAD, disk_cache_gb=230 * ROW / 1e9)
    assert prefix_folder.empty(folder) > 150 * ROW
    assert set(tmp_path.iterdir()) == others
