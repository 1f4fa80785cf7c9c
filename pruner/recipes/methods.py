"""The methods that a recipe can name, and what each of them needs."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Method:
    function: str
    """From a `Context` to an `Outcome`. It is named, not imported, as plans need no TensorFlow."""
    needs: Literal["weights", "samples"]
    """Samples come with a model to run them."""
    shrinking: str | None = None
    """The function for a recipe with `shrink`, if the method can choose whole units."""


METHODS = {
    "magnitude": Method(
        "pruner.methods.magnitude:prune",
        needs="weights",
        shrinking="pruner.methods.shrinking:by_magnitude",
    ),
    "wanda": Method("pruner.methods.wanda:prune", needs="samples"),
    "reconstruct": Method(
        "pruner.methods.reconstruct:prune",
        needs="samples",
        shrinking="pruner.methods.shrinking:by_reconstruction",
    ),
}
