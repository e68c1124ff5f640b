"""The models of one worker share its time, whatever a step of each costs."""

from types import SimpleNamespace

from edgespec.session.scheduling import worker


class Costing:
    """An engine whose steps move a made-up clock."""

    def __init__(self, clock, seconds):
        self.clock, self.seconds, self.busy, self.had = clock, seconds, True, 0.0

    def step(self):
        self.clock.now += self.seconds
        self.had += self.seconds


def test_quick_and_slow_models_get_equal_time_and_none_saves_any_up_while_idle(monkeypatch):
    clock, owner = SimpleNamespace(now=0.0), worker.Owner()
    monkeypatch.setattr(worker, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    quick, slow = Costing(clock, 1), Costing(clock, 50)
    owner.engines |= {quick, slow}
    quick.busy = False
    while clock.now < 1000:
        assert owner.take_turn()
    quick.busy, slow.had = True, 0
    while clock.now < 3000:
        assert owner.take_turn()
    assert abs(quick.had - slow.had) <= 50
    quick.busy = slow.busy = False
    assert not owner.take_turn()
