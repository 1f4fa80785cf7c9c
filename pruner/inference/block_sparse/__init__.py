"""Keras layers that skip the zero blocks of their kernels, and converting a model to them.

Importing this package registers all of its layers, so that Keras can load a converted model.
"""

from pruner.inference.block_sparse.conversion import to_block_sparse
from pruner.inference.block_sparse.dense import BlockSparseDense

__all__ = ["BlockSparseDense", "to_block_sparse"]
