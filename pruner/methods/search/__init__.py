"""Searches for the amounts that meet a goal, for `shrink: auto` and `sparsity: auto`."""

from pruner.methods.search.goals import search

__all__ = ["search"]
