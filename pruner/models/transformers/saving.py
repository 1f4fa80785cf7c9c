"""Turns an edited network into what a folder stores: renumbered tensors and a changed config."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
import transformers

from pruner.errors import PrunerError, warn
from pruner.formats.safetensors.config import update_json
from pruner.models.transformers.config_layers import layer_changes, renumbered
from pruner.models.transformers.groups import Run, agree
from pruner.models.transformers.layer_skipping import ModuleLayer
from pruner.models.transformers.library import calling_transformers
from pruner.models.transformers.network import Network
from pruner.models.transformers.resizing import ModuleGroup
from pruner.models.transformers.tensors import device
from pruner.weights.groups import Group

_POSITIONAL = "the layers depend on their position, or their number is fixed"


class ConfigCannotStateError(PrunerError):
    """Stock transformers could not build the edited model from a config."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}. An output that ends in .onnx has no such limit")
        self.reason = reason


@dataclass(frozen=True)
class StoredForm:
    """The changes to a model's config and tensor names that saving an edited model needs."""

    config_changes: Mapping[str, Any]
    """The new values for config.json. A dotted key refers to a nested config."""
    stacks: Mapping[str, Sequence[bool]]
    """By the stored name of each list that has lost layers, True for each layer that stays."""


def width_changes(groups: Sequence[Group], widths: Mapping[str, int]) -> dict[str, Any]:
    """Return the config values that describe the narrower model, or raise an error if none can.

    `groups` are those of the unpruned model. `widths` gives, by name, the number of units that stay
    in each group that is cut.
    """
    changes: dict[str, Any] = {}
    for group in (group for group in groups if group.name in widths):
        width = widths[group.name]
        stated_by = group.stated_by if isinstance(group, ModuleGroup) else None
        if group.config_obstacle or stated_by is None:
            raise ConfigCannotStateError(f"{group.name} is cut, but {group.config_obstacle}")
        if any(widths.get(g.name) != width for g in groups if g.setting == group.setting):
            raise ConfigCannotStateError(f"config.json has one {group.setting} for all layers")
        if group.widths and width not in group.widths:
            raise ConfigCannotStateError(f"{group.setting} cannot state a width of {width}")
        changes |= stated_by.changes(Fraction(width, group.width))
    return changes


def stored_form(
    network: Network,
    dense: Network,
    changes: Mapping[str, Any],
    layers: Sequence[ModuleLayer],
    dropped: Collection[str],
    run: Run,
) -> StoredForm:
    """Return the config changes and tensor names under which the edited `network` can be saved.

    `dense` is the unpruned network and `layers` are its residual layers, of which those named in
    `dropped` are gone. `changes` comes from `width_changes`. The result is tested by loading it and
    comparing the outputs of `run`, and `ConfigCannotStateError` is raised if that fails.
    """
    stacks: dict[str, list[bool]] = {}
    for stack in dict.fromkeys(_parent(layer.path) for layer in layers if layer.name in dropped):
        members = [layer for layer in layers if _parent(layer.path) == stack]
        kept = [layer.name not in dropped for layer in members]
        found = layer_changes(network.spec.changed(changes), stack, kept) if any(kept) else None
        if found is None:
            names = ", ".join(layer.name for layer in members if layer.name in dropped)
            cause = _POSITIONAL if any(kept) else "no layer is left there"
            raise ConfigCannotStateError(
                f"config.json cannot state the model without {names}, as {cause}"
            )
        changes = {**changes, **found}
        stacks[_parent(members[0].name)] = kept

    tensors = {new: x for name, x in network.stored.items() if (new := renumbered(name, stacks))}
    failure = "transformers does not load the edited model from its config.json"
    try:
        reloaded = Network(network.spec.changed(changes), tensors)
        is_same = agree(run(reloaded), run(network))
    except PrunerError as error:
        raise ConfigCannotStateError(f"{failure} ({error})") from error
    if not is_same:
        raise ConfigCannotStateError(f"{failure}: it gives other outputs")
    if dropped and not _generates(reloaded) and _generates(dense):
        # A T5 with fewer encoder than decoder layers gets too short a key-value cache.
        raise ConfigCannotStateError(f"transformers cannot generate without {', '.join(dropped)}")
    return StoredForm(changes, stacks)


def renumber_alignment_heads(folder: Path, form: StoredForm) -> None:
    """Update the `[layer, head]` pairs of a decoder from which Whisper takes its timestamps."""
    path = folder / "generation_config.json"
    for stack, kept in form.stacks.items():
        if stack.endswith("decoder.layers") and path.is_file():
            heads = json.loads(path.read_bytes()).get("alignment_heads") or ()
            stays = dict(enumerate(kept))
            left = [[sum(kept[:layer]), head] for layer, head in heads if stays.get(layer)]
            if len(left) < len(heads):
                warn(
                    f"only {len(left)} of the {len(heads)} alignment heads are left, so the "
                    f"timestamps of tokens {'may be worse' if left else 'cannot be computed'}"
                )
            if heads:
                update_json(path, {"alignment_heads": left})


def _generates(network: Network) -> bool:
    """Whether the module generates two tokens, which takes its key-value cache."""
    with suppress(PrunerError), calling_transformers("it cannot generate"):
        config = transformers.GenerationConfig.from_model_config(network.module.config)
        config.update(min_new_tokens=2, max_new_tokens=2)
        tokens = torch.ones((1, 2), dtype=torch.int64, device=device())
        network.private_module().generate(tokens, generation_config=config)
        return True
    return False


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
