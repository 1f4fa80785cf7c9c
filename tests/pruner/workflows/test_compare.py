import json

import numpy as np
import pytest

import pruner
from pruner import PrunerError, PruningWarning
from pruner.cli import main
from pruner.evaluation import timing
from tests.pruner.methods.samples import correlated, dense, mlp, relative_error, sequential

X = correlated(50, 16)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    whole, pruned = mlp(), mlp()
    pruner.prune_model(pruned, pruner.Recipe(sparsity=0.25, block=(1, 1)))
    whole.save(folder / "dense.keras")
    pruned.save(folder / "pruned.keras")
    whole.save_weights(folder / "dense.weights.h5")
    np.savez(folder / "data.npz", X, labels=np.argmax(whole(X), 1))
    return folder, whole, pruned


@pytest.fixture
def run(saved, monkeypatch, capsys):
    def run(*options, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["compare", "dense.keras", "pruned.keras", "--data", "data.npz", *options])
        output = capsys.readouterr()
        assert stop.value.code == status, output.err
        return output

    monkeypatch.chdir(saved[0])
    return run


@pytest.mark.slow
def test_files_live_models_and_the_command_agree_with_keras(saved, run):
    folder, whole, pruned = saved
    labels = np.argmax(whole(X), 1)

    result = pruner.compare(whole, pruned, (X, labels))

    assert (result.dense, result.pruned) == (1, np.mean(np.argmax(pruned(X), 1) == labels))
    assert result.times_faster is None
    assert pruner.compare(folder / "dense.keras", pruned, folder / "data.npz") == result
    assert json.loads(run("--json").out) == result.model_dump(mode="json")
    assert run().out == f"{result}\n"


def test_the_command_takes_a_metric_and_a_number_of_samples(saved, run):
    _, whole, pruned = saved
    result = json.loads(run("--metric", "error", "--samples", "2", "--json").out)
    ends = X[[0, -1]]
    assert result["drop"] == pytest.approx(relative_error(pruned(ends), whole(ends)), rel=1e-4)
    assert "did you mean 'error'" in run("--metric", "eror", status=1).err


def test_a_smaller_model_is_timed(saved, monkeypatch):
    monkeypatch.setattr(timing, "time_in_turns", lambda *_: [2.0, 1.0])
    whole, small = saved[1], sequential([16], dense(8, "b"))
    result = pruner.compare(whole, small, X)
    assert result.times_smaller == whole.count_params() / small.count_params()
    assert result.times_faster == 2


def test_wrong_labels_give_a_warning(saved):
    _, whole, pruned = saved
    with pytest.warns(PruningWarning, match=r"model's accuracy is only 0\.0%"):
        pruner.compare(whole, pruned, (X, np.argmin(whole(X), 1)))


def test_what_cannot_be_run_is_refused(saved):
    folder, whole, _ = saved
    with pytest.raises(PrunerError, match=r"runs both models.*not dense\.weights\.h5"):
        pruner.compare(folder / "dense.weights.h5", whole, X)
    with pytest.raises(PrunerError, match="Keras models or paths, not a list"):
        pruner.compare(whole, whole.get_weights(), X)


@pytest.mark.slow
@pytest.mark.parametrize("as_saved_model", [False, True])
def test_several_sigmoid_outputs_are_each_a_decision(as_saved_model, tmp_path):
    models = [sequential([16], dense(4, "a", "sigmoid")) for _ in range(2)]
    for index, bias in enumerate([12, -12]):
        models[index].set_weights([np.eye(16, 4) / 10, np.full(4, bias)])
        if as_saved_model:
            models[index].export(str(tmp_path / str(index)), verbose=False)
            models[index] = tmp_path / str(index)
    result = pruner.compare(*models, X)
    assert (result.metric, result.pruned) == ("agreement", 0)


def test_a_goal_on_shifted_labels_is_refused_before_any_pruning(saved):
    whole = saved[1]
    recipe = pruner.Recipe(shrink=0.95, goal={"max_drop": "1%"})
    labels = (np.argmax(whole(X), 1) + 1) % whole.output_shape[-1]
    with pytest.raises(PrunerError, match=r"cannot be checked.*accuracy is only 0\.0%"):
        pruner.shrink_model(whole, recipe, evaluation=(X, labels))
