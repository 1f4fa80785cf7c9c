"""The settings that every reader of samples is given, and the errors that readers share."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import tensorflow as tf

from pruner.data.labels import LabelReader
from pruner.data.runnable import BINARY_TASKS, Runnable
from pruner.data.samples import Purpose
from pruner.errors import PrunerError

MASK = "attention_mask"
TOKENS = "input_ids"
DECODER_TOKENS = f"decoder_{TOKENS}"


@dataclass(frozen=True)
class ReadRequest:
    model: Runnable
    purpose: Purpose
    source: str
    """The name of the data in messages, such as "calibration data reviews.txt"."""
    limit: int | None = None
    """The most samples to take, if the user set that."""
    length: int | None = None
    """The most tokens in a sample, if the user set that."""
    columns: dict[str, str] = field(default_factory=dict)
    """The data's name for each column that the user named, as in {"text": "review"}."""
    metric: object = None
    """The metric that the user chose, if any."""

    @cached_property
    def label_reader(self) -> LabelReader:
        """The one reader of this data's labels, so that all its batches are read alike."""
        names, is_multi_label = self.model.input_spec.label_names, self.model.task in BINARY_TASKS
        return LabelReader(names, self.source, self.needs_valid_labels, is_multi_label)

    @property
    def input_names(self) -> list[str]:
        """The names of the model's inputs, flat. Empty if it does not declare them."""
        names = self.model.input_spec.names
        return [] if names is None else list(tf.nest.flatten(names))

    @property
    def needs_valid_labels(self) -> bool:
        """Whether labels that do not fit are an error. Otherwise they are left out."""
        return self.purpose == "evaluation" and self.model.task not in ("language", "embedding")

    @property
    def tokens_per_batch(self) -> int:
        # A language model gives a logit for each token and each word of its vocabulary.
        return 512 if self.model.task == "language" else 2048

    def sample_limit(self, default: int) -> int | None:
        """Return the most samples to take. Without a setting, an evaluation takes all: None."""
        return self.limit or (default if self.purpose == "calibration" else None)

    def accepted(self, features: Any) -> dict[str, Any]:
        """Return those of a tokenizer's or an image processor's outputs that the model takes."""
        known = {*self.input_names, *self.model.input_spec.optional_names, MASK}
        return {k: v for k, v in features.items() if k in known or not self.input_names}

    def error(self, problem: str) -> PrunerError:
        return PrunerError(f"{self.source} {problem}")

    def error_at(self, position: str, problem: str) -> PrunerError:
        """Return an error about one place in the data, such as "line 3"."""
        return PrunerError(f"{self.source}, {position}, {problem}")

    def lacks(self, kind: str, converter: str) -> PrunerError:
        return self.error(
            f"is {kind}, but this model has no {converter}. Prepare the samples as "
            "for the model's training, and give them as arrays: "
            "np.savez('samples.npz', inputs, labels=labels), where the labels are optional"
        )
