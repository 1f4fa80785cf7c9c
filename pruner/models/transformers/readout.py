"""Picks, from all that a Hugging Face module returns, the outputs that pruning should preserve."""

from dataclasses import dataclass
from typing import Any

import torch

from pruner.data.runnable import Task
from pruner.models.transformers.arguments import (
    Arguments,
    output_mask_name,
    real_tokens,
)
from pruner.models.transformers.network import Network
from pruner.models.transformers.sentences import SentenceModules
from pruner.models.transformers.task import task_of

_IMPOSSIBLE = -1e4  # The logit of an answer that starts or ends in the padding.


@dataclass(frozen=True)
class Readout:
    """Turns a module's result into logits, embeddings or other outputs, according to `task`."""

    task: Task
    sentence_modules: SentenceModules | None = None
    takes_mean: bool = False
    """The embedding is the mean of the real tokens, and not the model's own pooled output."""

    def outputs(self, result: Any, arguments: Arguments) -> list[torch.Tensor]:
        return list(self.named_outputs(result, arguments).values())

    def named_outputs(self, result: Any, arguments: Arguments) -> dict[str, torch.Tensor]:
        """Return the model's outputs, the main one first, from what its module returned."""
        if self.sentence_modules is not None:
            return {"sentence_embedding": self.sentence_modules(result, arguments)}
        tensors = {
            name: x for name, x in result.items() if torch.is_tensor(x) and "loss" not in name
        }
        first = next(iter(tensors))
        if self.task == "embedding":
            name = "sentence_embedding" if "input_ids" in arguments else "embedding"
            return {name: self._embedding(result, tensors[first], arguments)}
        if "start_logits" in tensors:
            real = real_tokens(arguments, "attention_mask", tensors["start_logits"])
            return {n: tensors[n].where(real, _IMPOSSIBLE) for n in ("start_logits", "end_logits")}
        if self.task != "other":
            main = "logits" if "logits" in tensors else first
            return {main: tensors[main]}
        return {name: x for name, x in tensors.items() if x.is_floating_point() and x.ndim}

    def _embedding(self, result: Any, first: torch.Tensor, arguments: Arguments) -> torch.Tensor:
        if first.ndim == 2:  # A projection head has pooled already.
            return first
        if not self.takes_mean and "pooler_output" in result:
            return result["pooler_output"].flatten(1)
        tokens = first if first.ndim == 3 else first.flatten(2).mT
        real = real_tokens(arguments, output_mask_name(arguments), tokens)[..., None]
        return (tokens * real).sum(1) / real.sum(1).clamp(min=1)


def readout_of(network: Network, sentence_modules: SentenceModules | None) -> Readout:
    """Choose how to read a network's outputs.

    `sentence_modules` are the pooling and later steps of a sentence-transformers model, or None.
    """
    if sentence_modules is not None:
        return Readout("embedding", sentence_modules)
    has_random_pooler = any("pooler" in path for path in network.random_paths)
    takes_mean = network.module.main_input_name == "input_ids" or has_random_pooler
    return Readout(task_of(network.module), takes_mean=takes_mean)
