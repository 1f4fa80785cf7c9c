"""Activations and gradients for recovery. The loss and the weights stay in TensorFlow."""

import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
import torch

from pruner.data.runnable import Inputs
from pruner.models.protocol import Activations
from pruner.models.transformers.arguments import (
    CANNOT_RUN,
    Arguments,
    arguments_for,
    output_mask_name,
    real_tokens,
    with_hidden_states,
)
from pruner.models.transformers.library import calling_transformers
from pruner.models.transformers.network import Network
from pruner.models.transformers.readout import Readout
from pruner.models.transformers.tensors import device, to_numpy, to_tensorflow, to_torch

LARGE_VOCABULARY = 1024
"""From this size on, logits are given for only some positions: they would cost the most."""
MOST_POSITIONS = 96

_Weights = Mapping[str, torch.Tensor]
"""By stored name, tensors that override the network's."""


class TransformersStudent:
    """Trainable weights for a network. On a CPU, torch reads the variables without a copy."""

    def __init__(self, network: Network, readout: Readout, names: Collection[str]) -> None:
        self._network, self._readout = network, readout
        self.weights = {
            name: tf.Variable(to_tensorflow(network.stored[name]))
            for name in names
            if _is_trainable(network, name)
        }

    def activations(self, inputs: Inputs) -> Activations:
        return activations_of(self._network, self._readout, inputs, self._current())

    def gradients(
        self, inputs: Inputs, loss: Callable[[Activations], tf.Tensor]
    ) -> dict[str, tf.Tensor]:
        weights = {name: tensor.requires_grad_() for name, tensor in self._current().items()}
        with torch.enable_grad():
            outputs, states = _forward(self._network, self._readout, inputs, weights)
        activations = _in_tensorflow(outputs, states)
        watched = [*activations.outputs, *activations.states.values()]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(watched)
            value = loss(activations)
        pairs = [
            (tensor, to_torch(tf.convert_to_tensor(cotangent)).to(device()))
            for tensor, cotangent in zip(
                [*outputs, *states.values()], tape.gradient(value, watched), strict=True
            )
            if cotangent is not None and tensor.requires_grad
        ]
        if pairs:
            with (
                calling_transformers("the model's gradients cannot be computed"),
                _bfloat16_products(),
            ):
                torch.autograd.backward(*zip(*pairs, strict=True))
        return {name: to_tensorflow(w.grad) for name, w in weights.items() if w.grad is not None}

    def _current(self) -> dict[str, torch.Tensor]:
        """Return views of the variables. Drop them after a pass, or an update makes copies."""
        return {
            name: to_torch(tf.convert_to_tensor(variable)).to(device())
            for name, variable in self.weights.items()
        }


def activations_of(
    network: Network, readout: Readout, inputs: Inputs, weights: _Weights
) -> Activations:
    with torch.no_grad():
        return _in_tensorflow(*_forward(network, readout, inputs, weights))


@contextmanager
def _bfloat16_products() -> Iterator[None]:
    """Let a CPU round the operands of products to bfloat16, which training tolerates.

    That also selects oneDNN, which on AMD's processors is twice as fast without any rounding.
    """
    setting = torch.backends.mkldnn.matmul
    before, setting.fp32_precision = setting.fp32_precision, "bf16"
    try:
        yield
    finally:
        setting.fp32_precision = before


def _is_trainable(network: Network, name: str) -> bool:
    paths = network.paths_of.get(name, [])
    # If a tied weight is stored twice, a change to one copy would untie it on loading.
    has_copy = len(paths) > 1 and any(
        other not in network.paths_of and tensor.shape == network.stored[name].shape
        for other, tensor in network.stored.items()
    )
    return not has_copy and any(path in network.trained_paths for path in paths)


def _in_tensorflow(outputs: list[torch.Tensor], states: _Weights) -> Activations:
    return Activations(
        [to_tensorflow(output) for output in outputs],
        {name: to_tensorflow(state) for name, state in states.items()},
    )


def _forward(
    network: Network, readout: Readout, inputs: Inputs, weights: _Weights
) -> tuple[list[torch.Tensor], dict[str, torch.Tensor]]:
    """Return the outputs and the hidden states, without their padding."""
    module, arguments = network.module, arguments_for(network.module, inputs)
    by_path = {path: tensor for name, tensor in weights.items() for path in network.paths_of[name]}
    last_mask = output_mask_name(arguments)
    with calling_transformers(CANNOT_RUN), _bfloat16_products(), ExitStack() as hooks:
        head, positions = module.get_output_embeddings(), None
        if isinstance(head, torch.nn.Linear) and head.out_features >= LARGE_VOCABULARY:
            tokens = arguments.get("decoder_input_ids", arguments.get("input_ids"))
            positions = _SampledPositions(tokens, real_tokens(arguments, last_mask, tokens))
            hooks.enter_context(head.register_forward_pre_hook(positions.before_head))
        result = torch.func.functional_call(
            module, by_path, (), with_hidden_states(module, arguments), tie_weights=False
        )
        outputs = readout.outputs(result, arguments)
    if positions and positions.were_taken:
        outputs = [outputs[0][positions.real]]
    else:
        outputs = [_unpadded(output, arguments, last_mask) for output in outputs]
    states = {
        f"{key}.{index}": _unpadded(
            state, arguments, "attention_mask" if key.startswith("encoder") else last_mask
        )
        for key in ("encoder_hidden_states", "decoder_hidden_states", "hidden_states")
        for index, state in _distinct_states(result.get(key, ())).items()
    }
    return outputs, states


def _distinct_states(states: Sequence[Any]) -> dict[int, torch.Tensor]:
    """Number the hidden states, and leave out those that a dropped layer only passed on.

    The last state always stays, since it is the one that the model's head reads.
    """
    distinct: dict[int, torch.Tensor] = {}
    for index, state in enumerate(states):
        earlier = next((number for number, x in distinct.items() if x is state), None)
        if earlier is not None and index == len(states) - 1:
            distinct[index] = distinct.pop(earlier)
        elif earlier is None and isinstance(state, torch.Tensor):
            distinct[index] = state
    return distinct


class _SampledPositions:
    """A third of a batch's positions. The tokens seed the choice, so two models choose alike."""

    def __init__(self, tokens: torch.Tensor, real: torch.Tensor) -> None:
        used = np.flatnonzero(to_numpy(real.any(0)))
        random = np.random.default_rng(zlib.crc32(to_numpy(tokens).tobytes()))
        count = min(math.ceil(len(used) / 3), MOST_POSITIONS)
        self._indices = sorted(random.choice(used, count, replace=False).tolist())
        self._shape = tokens.shape
        self.real = real[:, self._indices]
        self.were_taken = False

    def before_head(self, _: torch.nn.Module, args: tuple[Any, ...]) -> Any:
        self.were_taken = args[0].shape[:-1] == self._shape
        return args[0][:, self._indices] if self.were_taken else None


def _unpadded(tensor: torch.Tensor, arguments: Arguments, mask: str) -> torch.Tensor:
    has_tokens = tensor.ndim == 3 and mask in arguments
    return tensor[real_tokens(arguments, mask, tensor)] if has_tokens else tensor
