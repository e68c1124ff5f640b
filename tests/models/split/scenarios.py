"""Things to do with a session, whose results must not depend on whether its model is split."""

import contextlib
import gc
import json
import os
import shutil
import sys
import traceback
from pathlib import Path

import pytest

import edgespec
from edgespec.session.saving.prefix_folder import prefix_folder
from edgespec.session.saving.state_file import Section, read_state, write_state
from tests.doubles import Knowing
from tests.ranks import ONE_THREAD, on_ranks, split
from tests.seeing import drawing, saved
from tests.session.test_memory import LETTERS, price, squeeze

SAMPLED = LETTERS | {"seed": 1, "logprobs": 2, "max_tokens": 3, "draft_tokens": 3}
TEXT = "the cat sat on the mat; " * 12  # more than two chunks
SAVED = "chat.edgespec"
SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
TOOL = {"name": "flag", "parameters": SCHEMA}


def case(folder, *scenarios, backend="", **options):
    return {"folder": str(folder), "scenarios": [each.__name__ for each in scenarios], "backend": backend} | {
        "options": {"draft": "none"} | options
    }


def assert_same_on_ranks(count, cases, scratch):
    """What the split saved is then resumed in one process."""
    cases = json.loads(json.dumps(cases, default=str))
    wanted = run_cases(cases, scratch / "whole", distributed=False)
    assert not (failures := [each for each in wanted.values() if isinstance(each, str)]), "\n".join(failures)
    kept, prefixes = Path("home", "cache"), shutil.ignore_patterns(prefix_folder().name)  # for the tokenizers
    shutil.copytree(scratch / "whole" / kept, scratch / "split" / kept, ignore=prefixes, dirs_exist_ok=True)
    got = on_ranks(count, run_cases, cases, scratch / "split", environments=[ONE_THREAD] * count)
    assert_alike(got, wanted, "case")
    saved_by_split = {name: each | {"scenarios": ["resuming"]} for name, each in cases.items() if "saving" in got[name]}
    for name, results in run_cases(saved_by_split, scratch / "whole", distributed=False).items():
        assert_alike(results, {"exact": got[name]["exact"], "resuming": wanted[name]["saving"]}, name)


def assert_alike(got, wanted, place):
    """Log-probabilities may differ a little where rows are not exact, as they do with the width of a pass."""
    if isinstance(wanted, dict | list) and type(got) is type(wanted) and len(got) == len(wanted):
        for key in wanted if isinstance(wanted, dict) else range(len(wanted)):
            assert_alike(got[key], wanted[key], f"{place}: {key}")
    else:
        assert got == (pytest.approx(wanted, abs=2e-3) if isinstance(wanted, float) else wanted), f"{place}: {got}"


def run_cases(cases, scratch, distributed=True):
    """It goes on after a failure, so that the other ranks are not left waiting."""
    results = {}
    if distributed and sys.platform == "linux":  # under conftest.py's policy, each hop would wait for a spinning thread
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    for name, each in cases.items():
        (own := Path(scratch, name)).mkdir(parents=True, exist_ok=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("EDGESPEC_BACKEND", each["backend"] or os.environ.get("EDGESPEC_BACKEND", ""))
            patch.setenv("EDGESPEC_HOME", str(Path(scratch, "home")))
            try:
                for session in (split if distributed else whole)(each["folder"], **each["options"]):
                    if distributed and not results:
                        gc.freeze()  # as conftest.py does
                    results[name] = {"exact": session.exact}
                    results[name] |= {key: globals()[key](session, own) for key in each["scenarios"]}
            except Exception:
                results[name] = traceback.format_exc()
    return json.loads(json.dumps(results))


def whole(folder, **options):
    with edgespec.load(folder, **options) as session:
        yield session


def said(reply):
    """With exact rows the numbers are text, so that every bit is compared."""
    form = repr if reply.stats.exact else float
    tops = [form(value) for row in reply.logprobs for _, value in row.top]
    counts = {"cached": reply.stats.cached_tokens, "drafted": reply.stats.drafted, "accepted": reply.stats.accepted}
    return {"tokens": reply.tokens, "logprobs": tops, **counts}


# The scenarios


def batch(session, scratch):
    """Replies begin while a long prompt is still being read."""
    return [said(reply) for reply in session.generate(["a", "one two one", TEXT], raw=True, **SAMPLED)]


def rollback(session, scratch):
    prompt, settings = list(range(20, 41)), SAMPLED | {"max_tokens": 6}
    plain = session.sequence(prompt, **settings).run()
    session.set_draft(Knowing(prompt + plain.tokens, "sometimes"))
    sequences = [session.sequence(each, **settings) for each in (prompt, prompt[:9])]
    while not all(each.finished for each in sequences):
        session.advance(sequences)
    assert 0 < sequences[0].reply.stats.acceptance < 1
    return [said(each.reply) | {"cached": None} for each in sequences]  # a write to disk may not have ended


def by_hand(session, scratch):
    sequence = session.sequence(list(range(40, 60)), **SAMPLED | {"max_tokens": 6})
    sequence.propose([1, 2]), sequence.verify(), sequence.accept()
    checkpoint, fork = sequence.checkpoint(), sequence.fork(seed=2)
    ahead = sequence.run().tokens
    sequence.restore(checkpoint)
    sequence.propose(ahead[1:4])
    agreed = sequence.verify()
    sequence.accept(1)
    beams = session.beam_search("one two", raw=True, beams=3, max_tokens=3)
    return [agreed, said(sequence.run()), said(fork.run()), [(beam.tokens, beam.score) for beam in beams]]


def prefixes(session, scratch):
    """Each later reply begins at a mark, if the cache needs one."""
    with session.chat(system=TEXT[:70], **SAMPLED) as chat:
        replies = [chat.send("One"), chat.send("Two"), list(chat.edit(2, "Three"))[-1].reply]
    replies.append(session.submit("Four", system=TEXT[:70], **SAMPLED).result())
    assert session._model.pinned_chunks or all(reply.stats.cached_tokens > 70 for reply in replies[1:])
    return [said(reply) for reply in replies]


def reading_ahead(session, scratch):
    chat = session.chat(**SAMPLED)
    while chat.read_ahead("dog " * 70):
        pass
    reply = chat.send("dog " * 70 + "barks")
    assert reply.stats.cached_tokens > 100
    return said(reply)


def constraints(session, scratch):
    return said(session.chat().send("Hi", schema=SCHEMA, max_tokens=6, seed=1, draft_tokens=3))


def tools(session, scratch):
    """For a model whose template has a format of calls."""
    named = {"type": "function", "function": {"name": "flag"}}
    reply = session.chat(tools=[TOOL], max_tokens=120, temperature=1, seed=1).send(
        "Hi", tool_choice=named, think=False, draft_tokens=3
    )
    assert reply.tool_calls
    return said(reply)


def preemption(session, scratch):
    """Memory runs out half way, so the newer sequence loses its cache and reads its text again."""
    jobs = [session.submit(letter * 200, raw=True, **SAMPLED | {"draft_tokens": 0, "max_tokens": 8}) for letter in "ab"]
    while next(jobs[1]).token is None:
        pass
    scheduler, budget = session._engine.scheduler, session.activity.budget_bytes
    squeeze(session, 0)
    scheduler.budget_bytes -= price(session, 200) // 8
    scheduler.step()
    assert session.activity.paused
    assert not scheduler._paused[0].state.caches.length
    scheduler.budget_bytes = budget
    return [job.result().tokens for job in jobs]


def drafts(session, scratch):
    """The drafter's own tokens, after a prompt of three chunks, and then its share of a batch."""
    sequence, proposed = session.sequence([7 * index % 59 for index in range(290)], draft_tokens=3, min_tokens=20), []
    for _ in range(2):
        proposed.append(list(sequence.propose()))
        sequence.verify(), sequence.accept()
    assert all(proposed)
    others = [session.sequence([start, 5, 9], draft_tokens=3, max_tokens=4, min_tokens=4) for start in (3, 4)]
    while not all(each.finished for each in others):
        session.advance(others)
    return [proposed, [said(each.reply) for each in others]]


def attending(session, scratch):
    """What Gemma's assistant reads of the last two layers' caches, to which its drafts are not very sensitive."""
    sequence = session.sequence(list(range(20)))
    session.advance([sequence])
    cache, depth = sequence._handle.state.caches.target, session._model.depth
    return [array[0, 0, :, 0].tolist() for layer in (depth - 2, depth - 1) for array in cache.attended(layer)]


def pictures(session, scratch):
    chat = session.chat(**SAMPLED)
    return [said(chat.send("What is it?", images=[saved(drawing())])), said(chat.send("And?"))]


def saving(session, scratch):
    """Each saves a chat, and resumes the one that the whole model saved."""
    with session.chat(system=TEXT[:70], **SAMPLED) as chat:
        chat.send("One")
        chat.save(scratch / SAVED)
    return resumed(session, scratch.parent.with_name("whole") / scratch.name / SAVED)


def resuming(session, scratch):
    return resumed(session, scratch.parent.with_name("split") / scratch.name / SAVED)


def resumed(session, path):
    """The edit goes back to a mark from the file."""
    with session.resume(path) as chat:
        chat.scope = "apart"
        replies = [chat.branch().send("Two"), list(chat.edit(0, "Three"))[-1].reply]
    assert session._model.pinned_chunks or all(reply.stats.cached_tokens > 70 for reply in replies)
    return [said(reply) for reply in replies]


def damage(session, scratch):
    with session.sequence(list(range(60, 90)), **SAMPLED) as sequence:
        session.advance([sequence])
        sequence.save(path := scratch / "sound.edgespec")
        wanted = sequence.run().tokens
    reply = session.resume_sequence(damaged(path, "target")).run()
    assert reply.tokens == wanted
    return said(reply)


def hidden_damage(session, scratch):
    """After `saving`, for a model whose last cache takes any arrays. A request may fail, but the session goes on."""
    with pytest.raises(ValueError, match="concatenate"), session.resume(damaged(scratch / SAVED, "mark")) as chat:
        list(chat.edit(0, "Five"))
    with contextlib.suppress(ValueError), session.resume(damaged(scratch / SAVED, "target")) as chat:
        chat.send("Six")
    return session.submit("Seven", **SAMPLED).result().tokens


def damaged(path, kind):
    """A copy with sound checksums. In each section of this kind, the last rank's last array is a little short."""
    file, sections = read_state(path), {}
    for section, stored in file.sections.items():
        arrays = dict(file.read(section))
        if section.startswith(kind):
            last = arrays[name := max(arrays)]
            arrays[name] = last[:, :, 1:] if last.ndim > 1 else last[1:]
        sections[section] = Section(stored.info, arrays)
    write_state(copy := path.with_stem(kind), file.record, sections)
    return copy


def on_disk(session, scratch):
    """For a session with a cache on disk and none in memory."""
    first = session.submit(TEXT, system=TEXT[:70], **SAMPLED).result()
    session._engine.scheduler.disk.writer.flush()
    replies = [session.submit(text, system=TEXT[:70], **SAMPLED).result() for text in (TEXT, "Another")]
    assert replies[0].stats.cached_tokens > 200
    return [said(reply) for reply in (first, *replies)]
