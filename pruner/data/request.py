"""What every reader of samples is told."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from pruner.data.runnable import Runnable
from pruner.data.samples import Purpose
from pruner.errors import PrunerError

MASK = "attention_mask"
TOKENS = "input_ids"


@dataclass(frozen=True)
class ReadRequest:
    model: Runnable
    purpose: Purpose
    source: str
    """What messages call the data."""
    most: int | None = None
    length: int | None = None

    @property
    def input_names(self) -> list[str]:
        """Empty if the model does not declare them."""
        names = self.model.input_spec.names
        return [] if names is None else list(tf.nest.flatten(names))

    @property
    def needs_sound_labels(self) -> bool:
        """Whether labels that do not fit are an error. Otherwise they are left out."""
        return self.purpose == "evaluation" and self.model.task not in ("language", "embedding")

    @property
    def tokens_per_batch(self) -> int:
        # A language model gives a logit for each token and each word of its vocabulary.
        return 512 if self.model.task == "language" else 2048

    def most_or(self, default: int) -> int | None:
        """The most samples to take. Unless told otherwise, an evaluation takes all."""
        return self.most or (default if self.purpose == "calibration" else None)

    def accepted(self, features: Any) -> dict[str, Any]:
        """Those of a tokenizer's or a processor's results that the model takes."""
        known = {*self.input_names, *self.model.input_spec.optional_names, MASK}
        return {k: v for k, v in features.items() if k in known or not self.input_names}

    def error(self, problem: str) -> PrunerError:
        return PrunerError(f"{self.source} {problem}")

    def lacks(self, kind: str, converter: str) -> PrunerError:
        return self.error(
            f"is {kind}, but this model has no {converter} of its own. Prepare the samples as "
            "for the model's training, and give them as arrays: "
            "np.savez('samples.npz', inputs, labels=labels), where the labels are optional"
        )
