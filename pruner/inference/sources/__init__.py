"""Presents each kind of model to the exporters, as a function of named inputs and outputs."""

from pruner.data import Samples
from pruner.data.runnable import Runnable
from pruner.errors import PrunerError
from pruner.inference.sources.keras import KerasSource, check_exportable, named_outputs
from pruner.inference.sources.saved_model import SavedModelSource
from pruner.inference.sources.tensorflow import TensorFlowSource
from pruner.models.keras.model import KerasModel
from pruner.models.protocol import Model
from pruner.models.saved_model.model import SavedModel


def tensorflow_source(model: Model, samples: Samples | None) -> TensorFlowSource:
    if isinstance(model, KerasModel):
        return KerasSource(model, samples)
    if isinstance(model, SavedModel):
        return SavedModelSource(model)
    raise PrunerError(f"a {type(model).__name__} cannot be exported in this format")


def check_tensorflow_model(model: Model, *, has_samples: bool) -> None:
    """Refuse a model that is known not to export."""
    if isinstance(model, KerasModel):
        check_exportable(model, has_samples=has_samples)
    else:
        tensorflow_source(model, None)


def declared_output_names(model: Runnable) -> list[str]:
    """Return the names of the outputs in order, or nothing if only a run would show them."""
    if isinstance(model, KerasModel):
        return list(named_outputs(getattr(model.model, "output", [])))
    return model.output_names if isinstance(model, SavedModel) else []
