"""A Hugging Face model as the source of an export."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pruner.data import Samples
from pruner.data.batches import filled_batches
from pruner.data.request import MASK, TOKENS
from pruner.data.runnable import Inputs
from pruner.inference.sources.protocol import Arrays, is_patch_embedding, with_tokenizer_defaults
from pruner.models.transformers.arguments import CANNOT_RUN
from pruner.models.transformers.library import calling_transformers
from pruner.models.transformers.model import TransformersModel

_RANDOM_LENGTHS = (5, 40)
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


class TransformersSource:
    """Its inputs are those that the model needs, and any that its tokenizer or `samples` give."""

    fixed_batch_size = None

    def __init__(self, model: TransformersModel, samples: Samples | None) -> None:
        self._model, self._samples = model, samples
        self.module = model.exportable_module()
        spec = model.input_spec
        required = list(spec.names)
        given = self._by_name(samples.inputs[0]) if samples else {}
        offered = [*given, MASK] if TOKENS in required else given
        self.input_names: list[str] = list(
            dict.fromkeys(
                [
                    *required,
                    # Unused ones too, so that the file can be fed all that the tokenizer returns.
                    *(spec.tokenizer.model_input_names if spec.tokenizer else ()),
                    *(name for name in offered if name in spec.optional_names),
                ]
            )
        )

    def named(self, inputs: Inputs) -> Arrays:
        given = with_tokenizer_defaults(self._by_name(inputs))
        return {name: _in_file_type(given[name]) for name in self.input_names}

    def random_batches(self, rows: int) -> list[Arrays]:
        batch = next(filled_batches(self._model.random_inputs(), rows))
        if batch.keys() != {TOKENS}:
            return [self.named(batch)]
        return [self._padded_text(batch[TOKENS], length) for length in _RANDOM_LENGTHS]

    def batch_to_trace(self) -> Arrays:
        """Return two rows, because an exporter may take an axis of size 1 for a constant."""
        if self._samples is None or self._is_plain_text:
            batch = self._model.random_inputs()
            if self._is_plain_text:
                return self._padded_text(batch[TOKENS], batch[TOKENS].shape[1])
            return self.named(batch)
        return self.named(next(filled_batches(self._samples.inputs[0], 2)))

    def varying_axes(self) -> dict[str, dict[int, str]]:
        """Name the axes of each input that may have any size.

        Those are the batch, the length of a text or a sound, and any axis that differs between the
        samples. An image keeps its size otherwise, since many models compute padding from it.
        """
        shapes = []
        if self._samples and not self._is_plain_text:
            shapes = [{n: x.shape for n, x in self.named(b).items()} for b in self._samples.inputs]
        axes = {}
        for name, values in self.batch_to_trace().items():
            sizes = zip(values.shape, *(shape[name] for shape in shapes), strict=True)
            axes[name] = {i: f"{name}_{i}" for i, seen in enumerate(sizes) if len({*seen}) > 1}
            if values.ndim == 2:
                axes[name][1] = "length" if self._is_plain_text else f"{name}_length"
            axes[name][0] = "batch"
        return axes

    def call(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        """Compute the named outputs from tensors in the order of `input_names`."""
        spec = self._model.input_spec
        given = zip(self.input_names, tensors, strict=True)
        used = {name: x for name, x in given if name in spec.names or name in spec.optional_names}
        return dict(self.module(**used))

    def run(self, examples: Sequence[Arrays]) -> list[Arrays]:
        with calling_transformers(CANNOT_RUN), torch.no_grad():
            calls = [self.call(*map(torch.tensor, example.values())) for example in examples]
        return [{name: y.numpy() for name, y in outputs.items()} for outputs in calls]

    def has_convolutions(self) -> bool:
        return any(
            isinstance(part, _CONVOLUTIONS)
            and not is_patch_embedding(part.kernel_size, part.stride)
            for part in self.module.modules()
        )

    @property
    def _is_plain_text(self) -> bool:
        return {*self.input_names} <= {TOKENS, MASK, "token_type_ids"}

    def _by_name(self, inputs: Inputs) -> Arrays:
        main_input = next(iter(self._model.input_spec.names))
        return inputs if isinstance(inputs, Mapping) else {main_input: inputs}

    def _padded_text(self, tokens: NDArray[Any], length: int) -> Arrays:
        """Repeat `tokens` up to `length`, and mask the end of the last row as padding."""
        length = min(length, self._model.input_spec.most_tokens or length)
        # The last token stays last, because some heads read only the end-of-text token.
        tokens = tokens[:, [*(np.arange(length - 1) % (tokens.shape[1] - 1)), -1]]
        mask = np.ones_like(tokens)
        mask[-1, -2:] = 0
        return self.named({TOKENS: tokens, MASK: mask})


def _in_file_type(values: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(values, np.int64 if values.dtype.kind in "iub" else np.float32)
