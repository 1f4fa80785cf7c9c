"""What a module's result means, and which parts of it are the model's outputs."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from pruner.data.runnable import Task
from pruner.models.transformers.arguments import (
    Arguments,
    has_decoder,
    has_two_towers,
    output_mask_name,
    real_tokens,
)
from pruner.models.transformers.network import Network
from pruner.models.transformers.sentences import Pooling

_CHOOSES = re.compile(r"Classification|MaskedLM|PreTraining|MultipleChoice|QuestionAnswering|CTC")
_IMPOSSIBLE = -1e4  # a logit


@dataclass(frozen=True)
class Readout:
    task: Task
    pooling: Pooling | None
    """For token vectors. Without it, the model's own pooled output is taken."""

    def outputs(self, result: Any, arguments: Arguments) -> list[torch.Tensor]:
        tensors = [value for value in result.values() if isinstance(value, torch.Tensor)]
        if self.task == "embedding":
            return [self._vectors(result, tensors[0], arguments)]
        if "start_logits" in result:
            spans = result["start_logits"], result["end_logits"]
            real = real_tokens(arguments, "attention_mask", spans[0])
            return [logits.where(real, _IMPOSSIBLE) for logits in spans]
        if self.task != "other":
            return [result.get("logits", tensors[0])]
        return [tensor for tensor in tensors if tensor.is_floating_point() and tensor.ndim]

    def _vectors(self, result: Any, first: torch.Tensor, arguments: Arguments) -> torch.Tensor:
        if first.ndim == 2:  # A projection head has pooled already.
            return first
        if self.pooling is None and "pooler_output" in result:
            return result["pooler_output"].flatten(1)
        tokens = first if first.ndim == 3 else first.flatten(2).mT
        real = real_tokens(arguments, output_mask_name(arguments), tokens)
        return (self.pooling or Pooling())(tokens, real)


def readout_of(network: Network, pooling: Pooling | None) -> Readout:
    if pooling:
        return Readout("embedding", pooling)
    takes_mean = network.module.main_input_name == "input_ids" or network.has_random_pooler
    return Readout(_task(network.module), Pooling() if takes_mean else None)


def _task(module: Any) -> Task:
    """transformers names its classes after their heads."""
    name, config = type(module).__name__, module.config
    if "Classification" in name:
        kind = getattr(config, "problem_type", None) or "single_label_classification"
        is_choice = config.num_labels > 1 and kind == "single_label_classification"
        return "logits" if is_choice else "other"
    if _CHOOSES.search(name):
        return "logits"
    if module.can_generate():
        return "logits" if has_decoder(module) else "language"
    is_bare = name.endswith(("Model", "WithProjection")) and not has_two_towers(module)
    return "embedding" if is_bare else "other"
