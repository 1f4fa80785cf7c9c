"""Calibrates a saved Keras model, and writes a copy in which only the pruned weights differ."""

from pathlib import Path
from typing import Any

import keras
from numpy.typing import NDArray

from pruner.calibration.data import read_samples
from pruner.calibration.run import calibrate
from pruner.calibration.tracing import cause_of
from pruner.errors import PrunerError
from pruner.formats.protocol import Checkpoint
from pruner.keras_weights import model_weights
from pruner.masks.arrays import as_tensor, on_host
from pruner.plan import Plan
from pruner.report import Report
from pruner.reporting.progress import Progress

_FROM_PYTHON = "load it yourself, and call pruner.prune_model(model, recipe, calibration=samples)"


def write_calibrated(
    checkpoint: Checkpoint, path: Path, plan: Plan, samples: str, progress: Progress | None
) -> Report:
    source = checkpoint.files[0]
    try:
        model = keras.saving.load_model(source, compile=False, safe_mode=True)
    except (ValueError, TypeError, ImportError, OSError) as error:
        raise PrunerError(
            f"Keras cannot load {source} in safe mode: {cause_of(error)}\n"
            f"If you trust the file, {_FROM_PYTHON}"
        ) from error
    weights = {weight.info.name: weight for weight in model_weights(model)}
    for name, target in plan.targets.items():
        if name not in weights or weights[name].info.shape != target.info.shape:
            raise PrunerError(f"{source} has no weight {name} once it is loaded; {_FROM_PYTHON}")

    outcome = calibrate(model, weights, plan, read_samples(samples, model), progress)
    changed = set(outcome.changed)
    leaders = {
        t.name: t.follows or t.name for t in plan.tensors if (t.follows or t.name) in changed
    }

    def replace(name: str) -> NDArray[Any]:
        return on_host(outcome.updated(leaders[name], as_tensor(checkpoint.read(name))))

    checkpoint.write_copy(path, leaders, replace)
    return outcome.report
