"""What checking and calibrating an export need from the model that it was made from."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pruner.data.request import MASK, TOKENS
from pruner.data.runnable import Inputs

Arrays = Mapping[str, NDArray[Any]]
"""One batch of inputs or outputs, under their names in the file, with the batch axis first."""


class Source(Protocol):
    """A model, with the inputs and outputs that its exported file has."""

    @property
    def fixed_batch_size(self) -> int | None:
        """The only batch size that the model takes, if it has one."""

    def named(self, inputs: Inputs) -> Arrays:
        """Convert one of the model's batches to the names and types of the file's inputs."""

    def random_batches(self, rows: int) -> list[Arrays]:
        """Return seeded random inputs, with several sizes of any axis that may vary."""

    def run(self, examples: Sequence[Arrays]) -> list[Arrays]:
        """Return the outputs of one call after another. The model is left as it was."""

    def has_convolutions(self) -> bool:
        """Return whether any convolution does more than embed the patches of an image."""


def is_patch_embedding(kernel_size: Sequence[int], strides: Sequence[int]) -> bool:
    """Return whether a convolution reads each input once, as the first layer of a ViT does."""
    return tuple(kernel_size) == tuple(strides) and max(strides) > 1


def with_tokenizer_defaults(inputs: Arrays) -> dict[str, Any]:
    """Add what transformers assumes when token ids come alone: no padding, and one segment."""
    if TOKENS not in inputs:
        return dict(inputs)
    tokens = inputs[TOKENS]
    return {MASK: np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens), **inputs}
