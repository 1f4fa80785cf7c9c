"""Reads the tokenizer, image processor and label names that come with a model."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from pruner.data.runnable import InputSpec
from pruner.errors import PrunerError, PruningWarning
from pruner.models.transformers.arguments import (
    accepted_names,
    decoder_tokens,
    is_encoder_decoder,
    required_names,
    text_config,
    vision_or_audio_config,
)
from pruner.models.transformers.library import calling_transformers
from pruner.models.transformers.padding import AUDIO_INPUTS, unpadded_sound
from pruner.models.transformers.sentences import SentenceModules

_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.spm", "tokenizer_config.json")
_LOCAL = {"local_files_only": True, "trust_remote_code": False}
_NO_LIMIT = 10**9  # A tokenizer with no limit states a huge one.


def read_input_spec(
    folder: Path, module: Any, sentence_modules: SentenceModules | None
) -> InputSpec:
    required, config = required_names(module), module.config
    tokenizer = processor = None
    if sentence_modules is not None:
        tokenizer = sentence_modules.tokenizer
    elif "input_ids" in required and any(any(folder.glob(name)) for name in _VOCABULARIES):
        tokenizer = _optional(f"the tokenizer of {folder}", lambda: _tokenizer(folder, config))
    is_timm = hasattr(config, "pretrained_cfg")
    has_processor = is_timm or any(folder.glob("*processor_config.json"))
    if "pixel_values" in required and has_processor:
        load = partial(transformers.AutoImageProcessor.from_pretrained, folder, **_LOCAL)
        processor = _optional(f"the image processor of {folder}", load)

    limits = (getattr(tokenizer, "model_max_length", None), _position_limit(module))
    labels = config.id2label if "Classification" in type(module).__name__ else {}
    generates = is_encoder_decoder(module) and module.can_generate()
    return InputSpec(
        names={name: name for name in required},
        optional_names=tuple(name for name in accepted_names(module) if name not in required),
        tokenizer=tokenizer,
        encode_text=None if sentence_modules is None else sentence_modules.encode_text,
        prompt=None if sentence_modules is None else sentence_modules.prompt,
        preprocess=partial(unpadded_sound, module)
        if module.main_input_name in AUDIO_INPUTS
        else None,
        most_tokens=min((int(n) for n in limits if n and 0 < n < _NO_LIMIT), default=None),
        image_processor=processor,
        decoder_tokens=partial(decoder_tokens, module) if generates else None,
        image_channels=_image_channels(module),
        label_names=tuple(str(labels[index]) for index in sorted(labels)),
    )


def _optional(what: str, load: Callable[[], Any]) -> Any:
    """Return `load()`, or warn and return None: samples given as arrays can do without it."""
    try:
        with calling_transformers(f"{what} cannot be loaded"):
            return load()
    except PrunerError as error:
        warnings.warn(str(error), PruningWarning, stacklevel=1)
        return None


def _tokenizer(folder: Path, config: Any) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="right", **_LOCAL)
    if tokenizer.pad_token is None:
        known = (getattr(config, "pad_token_id", None), tokenizer.eos_token_id, 0)
        index = next(index for index in known if index is not None and index >= 0)
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(index)
    return tokenizer


def _image_channels(module: Any) -> int:
    if timm_size := (getattr(module.config, "pretrained_cfg", None) or {}).get("input_size"):
        return int(timm_size[0])
    return int(getattr(vision_or_audio_config(module), "num_channels", 3))


def _position_limit(module: Any) -> int | None:
    for path, table in module.named_modules():
        is_table = path.endswith("position_embeddings") and isinstance(table, torch.nn.Embedding)
        if is_table and table.padding_idx is not None:  # RoBERTa's positions start after it.
            return int(table.num_embeddings - table.padding_idx - 1)
    return getattr(text_config(module), "max_position_embeddings", None)
