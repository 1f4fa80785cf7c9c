"""Searches for the amounts that meet a goal, wherever a recipe says `auto`."""

from pruner.methods.search.search import Search

__all__ = ["Search"]
