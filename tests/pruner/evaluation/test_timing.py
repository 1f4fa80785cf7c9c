"""The timer, on a simulated clock."""

from types import SimpleNamespace

import numpy as np
import pytest

from pruner.data import load_samples
from pruner.evaluation import timing
from pruner.reporting.comparison import Speedup
from tests.pruner.models.doubles import Function, text_model


@pytest.fixture
def clock(monkeypatch):
    """Until `spins_until`, some thread of the process is busy."""
    clock = SimpleNamespace(now=0.0, cpu=0.0, spins_until=0.0)

    def sleep(seconds):
        clock.cpu += np.clip(clock.spins_until - clock.now, 0, seconds)
        clock.now += seconds

    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(timing, "process_time", lambda: clock.cpu)
    monkeypatch.setattr(timing, "sleep", sleep)
    return clock


def taking(clock, seconds):
    def run(batch):
        clock.now += seconds(batch)

    return Function(run)


def ratio(models, batches):
    slow, quick = timing.time_in_turns(models, range(batches))
    return slow / quick


def test_tracing_for_a_new_shape_does_not_count(clock):
    def tracing(cost):
        traced = set()

        def seconds(batch):
            is_new = batch not in traced
            traced.add(batch)
            return cost + 0.2 * is_new

        return taking(clock, seconds)

    times = timing.time_in_turns([tracing(cost) for cost in (0.04, 0.02, 0.01)], range(100))
    assert times == pytest.approx([0.04, 0.02, 0.01])


@pytest.mark.parametrize("cost", [1e-4, 0.05, 0.4, 1.5])
@pytest.mark.parametrize("batches", [1, 1000])
def test_it_keeps_to_its_time(clock, cost, batches):
    models = [taking(clock, lambda _: cost), taking(clock, lambda _: cost / 2)]
    assert timing.time_in_turns(models, range(batches)) == pytest.approx([cost, cost / 2])
    assert clock.now < (17 if cost > 1e-4 else 0.5)


def test_a_machine_that_slows_down_slows_both(clock):
    models = [taking(clock, lambda _, c=cost: c * (1 + clock.now / 5)) for cost in (0.02, 0.01)]
    assert ratio(models, 20) == pytest.approx(2, rel=0.05)


def test_interruptions_do_not_favour_the_quicker_model(clock):
    random = np.random.default_rng(0)
    models = [
        taking(clock, lambda _, c=cost: c + 0.01 * random.poisson(100 * c)) for cost in (0.04, 0.01)
    ]
    assert ratio(models, 20) == pytest.approx(4, rel=0.08)


@pytest.mark.parametrize("cost", [0.01, 0.3, 1])
def test_the_chosen_batches_stand_for_all(clock, cost):
    """As for sorted text, where the part that pruning leaves grows with the length."""
    whole, left = np.linspace(1, 1.5, 40) * cost, np.linspace(0.25, 0.75, 40) * cost
    models = [taking(clock, times.__getitem__) for times in (whole, left)]
    assert ratio(models, 40) == pytest.approx(whole.sum() / left.sum(), rel=0.03)


def test_threads_that_still_spin_do_not_slow_the_next_model(clock):
    last = [None]

    def spinning(cost):
        def seconds(_):
            is_disturbed = last[0] != cost and clock.now < clock.spins_until
            last[0], clock.spins_until = cost, clock.now + cost + 0.05
            return cost + 0.03 * is_disturbed

        return taking(clock, seconds)

    assert ratio([spinning(0.06), spinning(0.02)], 1) == pytest.approx(3)


def test_a_model_that_times_itself_leaves_out_the_work_around_its_runtime(clock):
    def timing_itself(cost):
        def seconds(_):
            clock.now += cost + 0.5
            return cost

        return SimpleNamespace(seconds=seconds)

    assert ratio([timing_itself(2e-5), timing_itself(1e-5)], 100) == pytest.approx(2)
    assert clock.now < 17


@pytest.mark.parametrize(
    ("model", "data", "shape"),
    [
        (Function(), np.ones((40, 3), "float32"), (32, None)),
        (text_model(), ["a very good film"] * 700, (2048 // 6, 6)),
    ],
)
def test_a_speedup_says_for_which_batch_and_threads_it_holds(monkeypatch, model, data, shape):
    monkeypatch.setattr(timing, "time_in_turns", lambda *_: [3.0, 2.0])
    batches = load_samples(data, model, purpose="evaluation").inputs
    speedup = timing.measure_speedup(model, Function(threads=4), batches)
    assert speedup == Speedup(1.5, *shape, threads=4)
