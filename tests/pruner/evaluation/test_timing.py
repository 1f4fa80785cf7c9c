"""On a simulated clock."""

import numpy as np
import pytest

from pruner.evaluation import timing
from tests.pruner.models.doubles import Function


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    return now


def taking(clock, seconds):
    def run(batch):
        clock[0] += seconds(batch)

    return Function(run)


def test_tracing_and_other_work_do_not_count(clock):
    random = np.random.default_rng(0)

    def disturbed(cost):
        traced = set()

        def seconds(batch):
            tracing = 0 if batch in traced else 0.2
            traced.add(batch)
            return cost + tracing + (0.05 if random.random() < 0.15 else 0)

        return taking(clock, seconds)

    times = timing.time_in_turns([disturbed(cost) for cost in (0.04, 0.02, 0.01)], range(100))
    assert times == pytest.approx([0.04, 0.02, 0.01])


@pytest.mark.parametrize("cost", [1e-4, 0.05, 0.4, 1.5])
@pytest.mark.parametrize("batches", [1, 1000])
def test_it_keeps_to_its_time(clock, cost, batches):
    models = [taking(clock, lambda _: cost), taking(clock, lambda _: cost / 2)]
    assert timing.time_in_turns(models, range(batches)) == pytest.approx([cost, cost / 2])
    assert clock[0] < 17


def test_a_machine_that_slows_down_slows_both(clock):
    models = [taking(clock, lambda _, c=cost: c * (1 + clock[0])) for cost in (0.02, 0.01)]
    slow, quick = timing.time_in_turns(models, range(20))
    assert slow / quick == pytest.approx(2, rel=0.05)
