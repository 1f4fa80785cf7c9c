"""Block-sparse pruning for TensorFlow and Keras 3."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pruner import ops as ops
    from pruner.errors import PrunerError as PrunerError
    from pruner.errors import PruningWarning as PruningWarning
    from pruner.inference.block_sparse import BlockSparseDense as BlockSparseDense
    from pruner.inference.block_sparse import to_block_sparse as to_block_sparse
    from pruner.inference.export import export_litert as export_litert
    from pruner.inference.export import export_onnx as export_onnx
    from pruner.masks import compute_mask as compute_mask
    from pruner.packing.reader import load_packed as load_packed
    from pruner.packing.reader import unpack as unpack
    from pruner.packing.writer import pack as pack
    from pruner.recipes.recipe import Recipe as Recipe
    from pruner.reporting.comparison import Comparison as Comparison
    from pruner.reporting.report import Report as Report
    from pruner.training.callback import PruningCallback as PruningCallback
    from pruner.training.hook import PruningHook as PruningHook
    from pruner.workflows.checkpoint import prune_checkpoint as prune_checkpoint
    from pruner.workflows.compare import compare as compare
    from pruner.workflows.model import prune_model as prune_model
    from pruner.workflows.model import shrink_model as shrink_model

# Imported on first use: TensorFlow takes seconds, and recipes and `--help` do not need it.
_MODULE_OF = {
    "BlockSparseDense": "inference.block_sparse",
    "Comparison": "reporting.comparison",
    "PrunerError": "errors",
    "PruningCallback": "training.callback",
    "PruningHook": "training.hook",
    "PruningWarning": "errors",
    "Recipe": "recipes.recipe",
    "Report": "reporting.report",
    "compare": "workflows.compare",
    "compute_mask": "masks",
    "export_litert": "inference.export",
    "export_onnx": "inference.export",
    "load_packed": "packing.reader",
    "pack": "packing.writer",
    "prune_checkpoint": "workflows.checkpoint",
    "prune_model": "workflows.model",
    "shrink_model": "workflows.model",
    "to_block_sparse": "inference.block_sparse",
    "unpack": "packing.reader",
}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("pruner.ops")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'pruner' has no attribute {name!r}")
    return getattr(importlib.import_module(f"pruner.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "ops"]
