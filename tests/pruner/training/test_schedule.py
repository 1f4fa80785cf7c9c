import pytest
import tensorflow as tf
import yaml
from hypothesis import given
from hypothesis import strategies as st

from pruner import PrunerError, Recipe
from pruner.recipes.schedule import Schedule
from pruner.training.schedule import ResolvedSchedule


def updates(schedule):
    return [step for step in range(5000) if schedule.is_update(step)]


def test_there_is_an_update_at_the_end_even_off_the_beat():
    schedule = ResolvedSchedule.of(Schedule(end_step=150, frequency=100), None)
    assert updates(schedule) == [0, 100, 150]
    assert float(schedule.sparsity_at(150)(0.8)) == 0.8


def test_a_ramp_of_no_length_is_one_shot():
    schedule = ResolvedSchedule.of(Schedule(begin_step=7, end_step=7), None)
    assert updates(schedule) == [7]
    assert float(schedule.sparsity_at(7)(0.8)) == 0.8


@given(st.integers(0, 20), st.integers(0, 20), st.integers(1, 9), st.integers(0, 50))
def test_the_last_update_is_the_latest_one(begin, length, frequency, step):
    schedule = Schedule(begin_step=begin, end_step=begin + length, frequency=frequency)
    schedule = ResolvedSchedule.of(schedule, None)
    assert schedule.last_update(step) == max(
        filter(schedule.is_update, range(step + 1)), default=-1
    )


@pytest.mark.parametrize("power", [0.5, 1, 3])
def test_sparsity_follows_the_formula_with_the_same_bits_under_xla(power):
    schedule = Schedule(begin_step=3, end_step=40, initial_sparsity="20%", power=power)
    schedule = ResolvedSchedule.of(schedule, None)
    compiled = tf.function(lambda step: schedule.sparsity_at(step)(0.9), jit_compile=True)
    for step in range(3, 41):
        eager = float(schedule.sparsity_at(step)(0.9))
        assert eager == pytest.approx(0.9 + (0.2 - 0.9) * (1 - (step - 3) / 37) ** power, abs=1e-11)
        assert eager == float(compiled(tf.constant(step, tf.int64)))


def test_a_tensor_below_the_initial_sparsity_starts_at_its_own():
    schedule = ResolvedSchedule.of(Schedule(end_step=10, initial_sparsity=0.5), None)
    assert float(schedule.sparsity_at(0)(0.3)) == 0.3


@pytest.mark.parametrize(
    ("given_keys", "run", "expected"),
    [
        ({}, range(4690), (469, 3283, 100)),
        ({}, range(100), (10, 70, 3)),
        ({}, range(1), (0, 0, 1)),
        ({}, range(100, 200), (110, 170, 3)),
        ({"begin_step": 40, "frequency": 7}, range(100), (40, 80, 7)),
        ({"end_step": 500}, range(100), (0, 500, 100)),
    ],
)
def test_what_a_schedule_leaves_open_is_fitted_to_the_run(given_keys, run, expected):
    schedule = ResolvedSchedule.of(Schedule(**given_keys), None, run)
    assert (schedule.begin, schedule.end, schedule.frequency) == expected


@pytest.mark.parametrize(
    "schedule", [{"power": 2}, {}, {"begin_step": 0}, {"frequency": 100}, {"end_step": 50}]
)
def test_equal_recipes_update_at_the_same_steps(schedule, tmp_path):
    recipe = Recipe(sparsity=0.5, schedule=schedule)
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe.model_dump(mode="json")))
    copies = [
        Recipe(**recipe.model_dump()),
        Recipe(**recipe.model_dump(exclude_defaults=True)),
        Recipe.model_validate_json(recipe.model_dump_json()),
        Recipe.from_yaml(tmp_path / "recipe.yaml"),
    ]
    assert copies == [recipe] * 4
    steps = [updates(ResolvedSchedule.of(r.schedule, None, range(100))) for r in (recipe, *copies)]
    assert steps[1:] == steps[:1] * 4


def test_a_schedule_with_an_end_step_has_its_defaults():
    assert Schedule(end_step=5) == Schedule(begin_step=0, end_step=5, frequency=100)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"begin_step": 5, "end_step": 4}, "end_step 4 is before begin_step 5"),
        ({"frequency": 0}, "schedule.frequency"),
        ({"power": 0}, "schedule.power"),
        ({"power": True}, "expected a number"),
        ({"threshold_decay": 1}, "schedule.threshold_decay"),
        ({"end_step": 10**30}, "schedule.end_step"),
        ({"endstep": 3}, "did you mean 'end_step'"),
    ],
)
def test_a_bad_schedule_is_refused(schedule, message):
    with pytest.raises(PrunerError, match=message):
        Recipe.checked({"sparsity": 0.5, "schedule": schedule}, "recipe")
