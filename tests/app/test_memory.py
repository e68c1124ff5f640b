"""The app freezes the garbage collector while a model is loaded."""

import weakref

import pytest


@pytest.fixture
def collector():
    """The real one, which the other tests of the app go without."""


class Cycle:
    """As the modules of some models refer to each other."""

    def __init__(self):
        self.itself = self


def test_what_was_frozen_with_a_model_is_collected_when_it_is_replaced(user, tiny):
    held = Cycle()
    left = weakref.ref(held)
    user.load(str(tiny()))
    del held
    user.load(str(tiny(seed=1)))
    assert left() is None
