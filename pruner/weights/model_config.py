"""Reads model types, quantisation and tied embeddings from a transformers `config.json`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pruner.weights.tensors import TensorInfo

Config = Mapping[str, Any]

_HEAD = re.compile(
    r"((^|\.)((generator_)?lm_head(\.decoder|\.out_proj)?|\w*predictions\.decoder|pred_layer\.proj|lm_loss)"
    r"|^(decoder|proj_out|output_projection|vocab_projector|embed_out))\.weight$"
)
_SHARED_TABLE = re.compile(r"(en|de)coder\.embed_tokens\.weight$")


def model_types(config: Config) -> set[str]:
    """Return the `model_type` of the config and of every config nested in it."""
    return {str(part["model_type"]) for part in _nested_configs(config) if "model_type" in part}


def is_quantised(config: Config) -> bool:
    return any(part.get("quantization_config") for part in _nested_configs(config))


def tied_copies(tensors: Mapping[str, TensorInfo], config: Config) -> dict[str, TensorInfo]:
    """Return the stored tensors that transformers ties to the word embeddings, marked as such."""
    if not _ties_embeddings(config):
        return {}
    tables = [info for info in tensors.values() if info.role == "embedding"]
    shared = [info for info in tables if info.name.split(".")[-2:] == ["shared", "weight"]]
    copies = {}
    for name, info in tensors.items():
        if _HEAD.search(name) and info.role == "kernel":
            table = _best_match(info, shared) or _best_match(info, tables)
            if table or not any(map(_is_word_embedding, tables)):  # A file may keep only the head.
                copies[name] = replace(info, role="embedding", layout="io", follows=table)
        elif _SHARED_TABLE.search(name) and (table := _best_match(info, shared)):
            copies[name] = replace(info, follows=table)
    return copies


def _ties_embeddings(config: Config) -> bool:
    text = [part for part in (config, config.get("text_config")) if isinstance(part, Mapping)]
    stated = [part["tie_word_embeddings"] for part in text if "tie_word_embeddings" in part]
    if stated or len(text) > 1:
        return any(stated)
    # Before version 5, tying was the default, and defaults were not written.
    return str(config.get("transformers_version")).startswith("4.")


def _is_word_embedding(table: TensorInfo) -> bool:
    return (
        re.search(r"word|tok|wte|shared|embed_in|(^|\.)(w|embeddings?)\.w", table.name) is not None
    )


def _best_match(copy: TensorInfo, tables: list[TensorInfo]) -> str | None:
    """Return the name of the embedding table that `copy` is most likely tied to.

    It must have the same shape. Word embeddings are preferred, then a similar name, then a
    decoder's.
    """

    def closeness(table: TensorInfo) -> tuple[bool, int, bool]:
        common = set(table.name.split(".")) & set(copy.name.split("."))
        return _is_word_embedding(table), len(common), "decoder" in table.name

    alike = [table for table in tables if table.shape == copy.shape]
    return max(alike, key=closeness).name if alike else None


def _nested_configs(config: Config) -> Iterator[Config]:
    parts = [config]
    while parts:
        yield (part := parts.pop())
        parts += [value for value in part.values() if isinstance(value, Mapping)]
