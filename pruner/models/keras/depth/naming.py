"""Names the residual layers of a model after the Keras layers that they consist of."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import keras

from pruner.models.keras.depth.finding import Block, BlockFinder
from pruner.models.keras.functional import Bypass
from pruner.models.keras.weights import ModelWeight
from pruner.weights.keras_roles import snake_case
from pruner.weights.residual_layers import ResidualLayer

_SEPARATORS = "_-."


class FoundLayer(NamedTuple):
    description: ResidualLayer
    bypass: Bypass


def find_residual_layers(
    model: keras.Model, weights: Iterable[ModelWeight], earlier: Iterable[ResidualLayer] = ()
) -> dict[str, FoundLayer]:
    """Return the residual layers of a functional or Sequential model by name, in running order.

    `earlier` are those of the deeper model that this one was made from. They keep their names.
    """
    finder = BlockFinder(model, weights)
    earlier_names: Mapping[frozenset[str], str] = {each.tensors: each.name for each in earlier}
    found: dict[str, FoundLayer] = {}
    for block in finder.blocks():
        name = earlier_names.get(block.tensors) or block.prefix + _name_of(block, finder)
        name = _unused(name, found)
        found[name] = FoundLayer(ResidualLayer(name, block.tensors, block.obstacle), block.bypass)
    return found


def _name_of(block: Block, finder: BlockFinder) -> str:
    """Return what only the names of the block's layers with kernels start with, or the first."""
    inside = [node.operation for node in block.nodes if finder.kernels_of(node.operation)]
    start = _common_start([layer.name for layer in inside])
    is_automatic = start == snake_case(type(inside[0]).__name__)
    is_ambiguous = any(
        layer not in inside and _common_start([layer.name, start]) == start
        for layer in block.bypass.graph.layers
        if finder.kernels_of(layer)
    )
    return str(inside[0].name) if not start or is_automatic or is_ambiguous else start


def _common_start(names: Sequence[str]) -> str:
    """Return the whole words that all names start with: `block_2` for `block_2_a`, `block_2_b`."""
    start = ""
    for words in zip(*(re.split(f"([{re.escape(_SEPARATORS)}])", n) for n in names), strict=False):
        if len(set(words)) > 1:
            break
        start += words[0]
    return start.rstrip(_SEPARATORS)


def _unused(name: str, taken: Collection[str]) -> str:
    """Number a repeated name, which two calls of one shared layer have."""
    names = (name if n == 1 else f"{name}:{n}" for n in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)
