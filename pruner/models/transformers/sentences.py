"""What a sentence-transformers folder does with its encoder's token vectors."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from pruner.errors import PrunerError
from pruner.models.transformers.library import calling_transformers
from pruner.models.transformers.tensors import device

Step = Callable[[torch.Tensor], torch.Tensor]

# The flags of older configs, in the order in which their vectors are joined.
_MODE_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Pooling:
    modes: Sequence[str] = ("mean",)
    steps: Sequence[Step] = ()
    most_tokens: int | None = None

    def __call__(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        vectors = torch.cat([_pool(mode, tokens, mask[..., None]) for mode in self.modes], -1)
        for step in self.steps:
            vectors = step(vectors)
        return vectors


def read_pooling(folder: Path) -> Pooling | None:
    """None unless this is a sentence-transformers folder that pools."""
    if not (folder / "modules.json").is_file():
        return None
    with calling_transformers(f"the sentence-transformers modules of {folder} cannot be read"):
        modes, steps = None, []
        for module in _json(folder / "modules.json"):
            kind, home = module["type"].rpartition(".")[2], folder / module["path"]
            if kind == "Pooling":
                modes = _modes(_json(home / "config.json"))
            elif kind == "Dense":
                steps += _dense(home)
            elif kind == "Normalize":
                steps.append(partial(torch.nn.functional.normalize, dim=-1))
            elif kind not in ("Transformer", "Dropout"):
                raise PrunerError(f"{folder} has a module that cannot be run: {module['type']!r}")
        limits = folder / "sentence_bert_config.json"
        most_tokens = _json(limits).get("max_seq_length") if limits.is_file() else None
    return Pooling(modes, steps, most_tokens) if modes else None


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _modes(config: dict[str, Any]) -> list[str]:
    flagged = [mode for mode, flag in _MODE_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else named
    if unknown := set(modes) - set(_MODE_FLAGS):
        raise ValueError(f"the pooling mode {min(unknown)!r} is not known")
    return modes


def _dense(home: Path) -> list[Step]:
    if not (home / "model.safetensors").is_file():
        raise PrunerError(f"{home} has no model.safetensors, and a pickle is never opened")
    weights = {
        name.removeprefix("linear."): tensor.to(device(), torch.float32)
        for name, tensor in load_file(home / "model.safetensors").items()
    }
    name = _json(home / "config.json").get("activation_function", "Tanh").rpartition(".")[2]
    activation = getattr(torch.nn if name == "Identity" else torch.nn.modules.activation, name)
    return [partial(torch.nn.functional.linear, **weights), activation()]


def _pool(mode: str, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mode == "max":
        return tokens.masked_fill(~mask, -1e9).amax(1)
    rank = mask.cumsum(1) * mask
    weights = {
        "cls": rank == 1,
        "lasttoken": rank == rank.amax(1, keepdim=True),
        "weightedmean": rank,
    }.get(mode, mask)
    total = weights.sum(1).clamp(min=1)
    return (tokens * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
