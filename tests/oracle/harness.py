"""Finds the fixtures that the scripts in make/ wrote, and sets them up.

A folder of fixtures/ holds a drafter, and what its authors' class made of it on a target of fixtures/targets/:
`logits-TARGET.npz` if its weights are random, `drafts-TARGET.npz` if it was trained. A folder with no config.json
holds a target's own MTP head.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import edgespec
from edgespec.drafters.trained.drafter import TrainedDrafter

FIXTURES = Path(__file__).parent / "fixtures"
PROMPT = 6  # each text is this many random tokens, then the target's greedy continuation


@dataclass(frozen=True)
class Case:
    folder: Path
    target: str

    def __str__(self):
        return f"{self.folder.name}-on-{self.target}"

    @property
    def texts(self):
        return json.loads((FIXTURES / "targets" / self.target / "texts.json").read_text())

    def expected(self, what):
        return dict(np.load(self.folder / f"{what}-{self.target}.npz"))

    def prepare(self, scratch, dtype=mx.float32):
        """The target's folder, and what `draft=` calls the drafter."""
        if (self.folder / "config.json").exists():
            return target_folder(self.target, scratch, dtype=dtype), str(self.folder)
        return target_folder(self.target, scratch, self.folder, dtype), "mtp"

    def load(self, scratch, *others, **options):
        target, draft = self.prepare(scratch)
        return edgespec.load(target, draft=[draft, *others], **options)


def each_case(what, *, one_target=False):
    """Runs a test for every fixture with `logits`, or with `drafts`. Given the choice, one target is the hybrid."""
    paths = sorted(FIXTURES.glob(f"*/{what}-*.npz"))
    assert paths, f"No fixture holds {what}."
    cases = [Case(path.parent, path.stem.removeprefix(f"{what}-")) for path in paths]
    if one_target:
        cases = list({case.folder: case for case in cases}.values())
    return pytest.mark.parametrize("case", cases, ids=str)


def target_folder(name, scratch, head=None, dtype=mx.float32):
    """A copy of a target, with any head in a side file. In float32, rounding cannot decide a token."""
    folder = scratch / name
    shutil.copytree(FIXTURES / "targets" / name, folder, dirs_exist_ok=True)
    if head:
        shutil.copy(head / "mtp.safetensors", folder)
    tensors = mx.load(str(FIXTURES / "targets" / name / "model.safetensors"))
    cast = {key: tensor.astype(dtype) if tensor.dtype == mx.float16 else tensor for key, tensor in tensors.items()}
    mx.save_safetensors(str(folder / "model.safetensors"), cast)
    return str(folder)


def after_loading(monkeypatch, change):
    """Call `change(network)` on each trained drafter that is loaded."""
    load = TrainedDrafter.load

    def load_and_change(network, *arguments):
        load(network, *arguments)
        change(network)

    monkeypatch.setattr(TrainedDrafter, "load", load_and_change)


def swap_arguments(monkeypatch, network, swap):
    """Make a drafter propose from the context and the draft that `swap(context, draft)` returns."""
    state = type(network.begin())
    propose = state.propose
    monkeypatch.setattr(state, "propose", lambda self, context, draft: propose(self, *swap(context, draft)))


class Watched:
    """A draft that notes what each token was drawn from, with a column for each of the target's ids."""

    def __init__(self, draft, length, width):
        self.draft, self.length, self.width = draft, length, width
        self.logits, self.confidence = [], []

    @property
    def room(self):
        return self.length - len(self.logits)  # the loop's own draft may stop at an end token

    def draw(self, logits, ids=None, confidence=None):
        rows = np.full((len(logits), self.width), -np.inf, np.float32)
        rows[:, slice(None) if ids is None else np.array(ids)] = logits.astype(mx.float32)
        self.logits.extend(rows)
        self.confidence.extend([] if confidence is None else confidence.tolist())
        return self.draft.draw(logits, ids, confidence)


def watch_logits(case, monkeypatch):
    """Returns `check(session)`, which compares the oracle's logits with those of a drafter loaded from now on."""
    expected, text, drafts = case.expected("logits"), case.texts[0], []
    _, length, width = expected["logits"].shape

    def watch(context, draft):
        drafts.append(Watched(draft, length, width))
        return context, drafts[-1]

    def check(session):
        sequence = session.sequence(text[:2], draft_tokens=length)
        for anchor in expected["anchors"]:
            sequence.restart(text[: anchor + 1], draft_tokens=length)
            sequence.propose()
            sequence.verify()
            sequence.accept(0)
        np.testing.assert_allclose([draft.logits for draft in drafts], expected["logits"], atol=2e-3)
        confidence = expected.get("confidence", np.empty((len(drafts), 0)))
        np.testing.assert_allclose([draft.confidence for draft in drafts], confidence, atol=1e-3)

    after_loading(monkeypatch, lambda network: swap_arguments(monkeypatch, network, watch))
    return check
