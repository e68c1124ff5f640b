import mlx.core as mx
import pytest

import edgespec
from edgespec.drafters.protocol import Context
from edgespec.drafters.trained.state import CachedState
from edgespec.models.caches.features import WINDOW, Features
from tests.oracle.harness import FIXTURES, target_folder


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with edgespec.load(target_folder("dense", tmp_path_factory.mktemp("target")), draft="none") as session:
        yield session


def context(start, end, tokens=None):
    """Each row of the features holds its position."""
    features = Features()
    features.write(start, mx.arange(start, end)[:, None])
    return Context([0] * (tokens or end + 1), features, None)


def read(state, context):
    rows = state.unread(context)
    for past in state.pasts:
        past.update_and_fetch(rows[None, None], rows[None, None])
    return rows.flatten().tolist()


def held(state):
    return state.pasts[0].rows()[0].flatten().tolist()


def test_only_new_rows_are_read_and_always_the_last():
    state = CachedState(2, None)
    assert read(state, context(0, 3)) == [0, 1, 2]
    assert state.backlog(context(0, 5)) == 2
    assert read(state, context(0, 5)) == [3, 4]
    assert read(state, context(0, 5)) == [4]
    assert held(state) == [0, 1, 2, 3, 4]


def test_a_state_that_fell_behind_the_window_begins_again_at_true_positions():
    state = CachedState(1, None)
    read(state, context(0, 3))
    assert read(state, context(7, 9)) == held(state) == [7, 8]
    assert state.position == 9
    state.rewind(4)
    assert read(state, context(2, 6)) == held(state) == [2, 3, 4, 5]


def test_an_edit_to_a_resumed_sequence_keeps_the_rows_before_it(session, tmp_path):
    session.set_draft(FIXTURES / "eagle3-trained")
    sequence = session.sequence(list(range(20)), draft_tokens=3, min_tokens=4, max_tokens=4)
    sequence.run()
    sequence.save(tmp_path / "state")
    resumed = session.resume_sequence(tmp_path / "state")
    resumed.restart([*range(10), 30, 31, 32], draft_tokens=3)
    assert resumed.propose()
    (past,) = resumed._handle.state.caches.drafts["eagle3"].pasts
    assert (past.start, past.offset) == (0, 12)


def test_without_the_latest_features_there_is_nothing_to_read():
    assert CachedState(1, None).unread(context(0, 3, tokens=6)) is None
    assert CachedState(1, None).unread(Context([0], Features(), None)) is None


def test_a_fork_and_an_export_are_untouched_by_later_rows():
    state = CachedState(1, None)
    read(state, context(5, 8))
    twin, loaded = state.fork(), CachedState(1, None)
    loaded.load(state.export())
    state.rewind(6)
    state.pasts[0].update_and_fetch(*[mx.array([[[[-1]]]])] * 2)
    assert held(state) == [5, -1]
    assert held(twin) == held(loaded) == [5, 6, 7]
    assert read(loaded, context(5, 9)) == [8]


def test_the_export_of_another_drafter_is_refused():
    with pytest.raises(ValueError, match="another number of layers"):
        CachedState(2, None).load(CachedState(1, None).export())


def test_sliding_layers_forget_old_rows_and_draft_the_same(session):
    session.set_draft(FIXTURES / "dflash2")
    sequence = session.sequence([1, 2, 3], draft_tokens=3, min_tokens=100)
    for _ in range(30):
        fresh = session.sequence(list(sequence.tokens), draft_tokens=3, min_tokens=100)
        assert sequence.propose() == fresh.propose()
        fresh.close()
        sequence.verify()
        sequence.accept()
    (state,) = sequence._handle.state.caches.drafts.values()
    assert all(5 <= past.offset - past.start < 20 for past in state.pasts)


def test_a_prompt_longer_than_the_window_is_drafted_for_and_resumed(session, tmp_path):
    session.set_draft(FIXTURES / "dflash")
    sequence = session.sequence([7 * i % 60 for i in range(WINDOW + 300)], draft_tokens=3, min_tokens=100)
    assert len(sequence.propose()) == 3
    sequence.verify()
    sequence.accept()
    sequence.save(tmp_path / "state")
    assert session.resume_sequence(tmp_path / "state").propose() == sequence.propose()
