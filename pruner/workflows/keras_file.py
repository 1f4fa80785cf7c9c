"""Calibrates a saved Keras model, and writes a copy in which only the pruned weights differ."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from pruner.errors import PrunerError
from pruner.formats.protocol import Checkpoint
from pruner.masks.arrays import as_tensor, on_host
from pruner.methods.calibration.layerwise import calibrate
from pruner.models.keras.errors import load_safely
from pruner.models.keras.samples import read_samples
from pruner.models.keras.weights import model_weights
from pruner.recipes.plan import Plan
from pruner.reporting.progress import Progress
from pruner.reporting.report import Report

_FROM_PYTHON = "pruner.prune_model(model, recipe, calibration=samples)"


def write_calibrated(
    checkpoint: Checkpoint, path: Path, plan: Plan, samples: str, progress: Progress | None
) -> Report:
    source = checkpoint.files[0]
    model = load_safely(source, instead=_FROM_PYTHON)
    weights = {weight.info.name: weight for weight in model_weights(model)}
    for name, target in plan.targets.items():
        if name not in weights or weights[name].info.shape != target.info.shape:
            raise PrunerError(f"{source} has no weight {name} once loaded; call {_FROM_PYTHON}")

    outcome = calibrate(model, weights, plan, read_samples(samples, model), progress)
    changed = set(outcome.changed)
    leaders = {
        t.name: t.follows or t.name for t in plan.tensors if (t.follows or t.name) in changed
    }

    def replace(name: str) -> NDArray[Any]:
        return on_host(outcome.updated(leaders[name], as_tensor(checkpoint.read(name))))

    checkpoint.write_copy(path, leaders, replace)
    return outcome.report
