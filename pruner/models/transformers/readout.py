"""Picks, from all that a Hugging Face module returns, the outputs that pruning should preserve."""

from dataclasses import dataclass
from typing import Any

import torch

from pruner.data.runnable import Task
from pruner.errors import PrunerError
from pruner.models.transformers.arguments import (
    Arguments,
    output_mask_name,
    real_tokens,
)
from pruner.models.transformers.network import Network
from pruner.models.transformers.sentences import SentenceModules
from pruner.models.transformers.task import task_of

_IMPOSSIBLE = -1e4  # The logit of an answer that lies in the padding.
# An output of one of these names shows that the model chooses how long its result is.
_CHOSEN_LENGTHS = {
    "waveform": "how long its speech is",
    "duration_outputs": "how long its speech is",
    "keypoints": "how many keypoints it gives",
}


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
        if chosen := tensors.keys() & _CHOSEN_LENGTHS:
            raise PrunerError(
                f"the model chooses {_CHOSEN_LENGTHS[min(chosen)]}, so its outputs cannot be "
                "compared with a pruned model's. `sparsity` without data does not run the model"
            )
        first = next(iter(tensors))
        if self.task == "embedding":
            name = "sentence_embedding" if "input_ids" in arguments else "embedding"
            return {name: self._embedding(result, tensors[first], arguments)}
        if "start_logits" in tensors:
            return {n: _token_logits(tensors[n], arguments) for n in ("start_logits", "end_logits")}
        if type(result).__name__ == "TableQuestionAnsweringOutput":
            return tensors | {"logits": _token_logits(tensors["logits"], arguments)}
        if self.task == "other":
            names = [name for name, x in tensors.items() if x.is_floating_point() and x.ndim]
            return {name: tensors[name] for name in sorted(names, key=_is_hidden_state)}
        main = "logits" if "logits" in tensors else first
        if main.endswith("_embeds"):  # BLIP gives the logits of its answer only to its loss.
            raise PrunerError(f"the model returns {main} but no logits, so it cannot be measured")
        return {main: tensors[main]}

    def _embedding(self, result: Any, first: torch.Tensor, arguments: Arguments) -> torch.Tensor:
        if first.ndim == 2:  # A projection head has pooled already.
            return first
        if not self.takes_mean and "pooler_output" in result:
            return result["pooler_output"].flatten(1)
        tokens = first if first.ndim == 3 else first.flatten(2).mT
        real = real_tokens(arguments, output_mask_name(arguments), tokens)[..., None]
        return (tokens * real).sum(1) / real.sum(1).clamp(min=1)


def _token_logits(logits: torch.Tensor, arguments: Arguments) -> torch.Tensor:
    """Return the logits of an answer's tokens, `[samples, tokens]`, with the padding ruled out."""
    if "pixel_values" in arguments:  # LayoutLMv3 also scores the patches that follow the text.
        logits = logits[:, : arguments["input_ids"].shape[1]]
    return logits.where(real_tokens(arguments, "attention_mask", logits), _IMPOSSIBLE)


def _is_hidden_state(name: str) -> bool:
    return name.endswith("hidden_state")


def readout_of(network: Network, sentence_modules: SentenceModules | None) -> Readout:
    """Choose how to read a network's outputs.

    `sentence_modules` are the pooling and later steps of a sentence-transformers model, or None.
    """
    if sentence_modules is not None and sentence_modules.embeds:
        return Readout("embedding", sentence_modules)
    has_random_pooler = any("pooler" in path for path in network.random_paths)
    takes_mean = network.module.main_input_name == "input_ids" or has_random_pooler
    return Readout(task_of(network.module), takes_mean=takes_mean)
