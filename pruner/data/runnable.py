"""The interface of anything that can be run on samples: a model, or an exported file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Inputs = Any
"""A batch: NumPy arrays in the structure that the model takes.

In a dict of token ids, `attention_mask` is 0 where there is padding.
"""

Preprocess = Callable[[Inputs, Any], tuple[Inputs, Any]]
"""Changes the inputs and the labels, which may be None, of a batch of one sample."""

PaddingMasks = Sequence[NDArray[np.bool_] | None]
"""For each output, None or an array of its leading [samples, tokens] that is False at padding."""

Task = Literal[
    "logits",
    "probabilities",
    "binary logits",
    "binary probabilities",
    "scores",
    "language",
    "embedding",
    "other",
]
"""What the last axis of an output holds.

`logits` and `probabilities` are those of classes, of which one is right. In the binary tasks, each
value says yes or no by itself. `scores` are numbers to predict or to rank by, and `language` is the
logits of the next token.
"""
CLASS_TASKS: tuple[Task, ...] = ("logits", "probabilities")
BINARY_TASKS: tuple[Task, ...] = ("binary logits", "binary probabilities")


@dataclass(frozen=True)
class InputSpec:
    """How a model takes its samples."""

    names: Any = None
    """The name of each input, in the structure of a batch, or None if that is not declared."""
    optional_names: tuple[str, ...] = ()
    """Further keys that a batch may have, if it is a dict."""
    tokenizer: Any = None
    """A Hugging Face tokenizer that pads on the right."""
    encode_text: Callable[[Any, int | None], dict[str, list[int]]] | None = None
    """Used in place of the tokenizer, on a text, a pair or a chat, and the most tokens to give."""
    prompt: str | None = None
    """What `encode_text` puts before every text."""
    ignores_padding: bool = True
    """Whether padding leaves the outputs alone. If not, only texts of one length share a batch."""
    preprocess: Preprocess | None = None
    """Applied to each sample as it is read, for example to trim the padding from a sound."""
    most_tokens: int | None = None
    image_processor: Any = None
    """A Hugging Face image processor."""
    image_channels: int = 3
    """1 if the model takes grey images, and 3 if it takes RGB."""
    label_names: tuple[str, ...] = ()
    batch_size: int | None = None
    """The size of a batch, if the model takes only one size."""
    padding_masks: Callable[[Inputs], PaddingMasks] | None = None
    """For a model that works out its own padding: gives the masks of a batch's outputs."""
    decoder_tokens: Callable[[NDArray[Any]], NDArray[Any]] | None = None
    """For an encoder-decoder: the decoder's input from labels of shape [samples, tokens]."""


class Runnable(Protocol):
    """Takes a batch and gives outputs.

    It may also have `seconds(inputs)`, which runs a batch and returns the time that its runtime
    took, without the conversions around it. The timer then uses that, and does not time `run`.
    """

    @property
    def input_spec(self) -> InputSpec: ...

    @property
    def task(self) -> Task:
        """What the main output holds."""

    @property
    def threads(self) -> int | None:
        """The number of CPU threads that it computes with, or None on a GPU."""

    def run(self, inputs: Inputs) -> list[NDArray[Any]]:
        """The outputs for a batch, the main one first, computed as its users would."""


@dataclass(frozen=True)
class RunnableFunction:
    """A `Runnable` that is given as a function from a batch to its outputs."""

    input_spec: InputSpec
    task: Task
    threads: int | None
    run: Callable[[Inputs], list[NDArray[Any]]]


@runtime_checkable
class HasOutputTasks(Protocol):
    @property
    def output_tasks(self) -> dict[str, Task]:
        """What each output holds, by its name, in the order in which `run` gives them."""


@runtime_checkable
class HasState(Protocol):
    def carrying_state(self) -> Callable[[Inputs], list[NDArray[Any]]]:
        """Return a `run` that starts from the model's state, and carries it from batch to batch.

        A stateful recurrent layer has such a state. The model's own copy of it does not change.
        """


class ChannelVariances(NamedTuple):
    """The variance of each channel that reaches a normalization layer, of shape [channels]."""

    found: NDArray[Any]
    """In one batch."""
    stored: NDArray[Any]
    """In the training data, as the layer stored it."""
    values_per_channel: int
    is_moving_average: bool


@runtime_checkable
class HasNormalization(Protocol):
    def normalization_variances(self, inputs: Inputs) -> list[ChannelVariances]:
        """Measure a batch at those layers with stored statistics that come first in the model."""
