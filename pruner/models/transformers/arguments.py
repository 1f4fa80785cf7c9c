"""Turns a batch into the arguments of a module, and tells its samples from their padding."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from pruner.data.runnable import Inputs
from pruner.errors import PrunerError
from pruner.models.transformers.library import calling_transformers
from pruner.models.transformers.tensors import device, to_torch

Arguments = dict[str, Any]

CANNOT_RUN = "the model cannot run on these samples"

_SAMPLE_DATA = re.compile(r"(?!past_|output_)\w+_(ids|mask|values|features)|bbox")
_TRIAL_SAMPLES, _TRIAL_TOKENS = 2, 8


def accepted_names(module: Any) -> list[str]:
    return [*filter(_SAMPLE_DATA.fullmatch, inspect.signature(module.forward).parameters)]


def required_names(module: Any) -> list[str]:
    if has_two_towers(module):
        return ["input_ids", "pixel_values"]
    names = [module.main_input_name]
    if has_decoder(module) and names != ["input_ids"]:
        names.append("decoder_input_ids")
    return names


def has_decoder(module: Any) -> bool:
    return "decoder_input_ids" in accepted_names(module)


def has_two_towers(module: Any) -> bool:
    """It compares texts with images, as CLIP does."""
    return {"input_ids", "pixel_values"} <= {*accepted_names(module)} and not module.can_generate()


def arguments_for(module: Any, inputs: Inputs) -> Arguments:
    batch = inputs if isinstance(inputs, Mapping) else {module.main_input_name: inputs}
    if missing := [name for name in required_names(module) if name not in batch]:
        raise PrunerError(f"{type(module).__name__} needs an input named {missing[0]}")
    arguments = {name: _argument(batch[name]) for name in accepted_names(module) if name in batch}
    return completed_arguments(module, arguments)


def completed_arguments(module: Any, tensors: Mapping[str, torch.Tensor]) -> Arguments:
    """Add the decoder's inputs and the options with which every model is run."""
    arguments: Arguments = dict(tensors)
    if has_decoder(module) and "decoder_input_ids" not in arguments:
        arguments |= _teacher_forcing(module, arguments)
    if "use_cache" in inspect.signature(module.forward).parameters:
        arguments["use_cache"] = False
    return arguments | {"return_dict": True}


def output_mask_name(arguments: Arguments) -> str:
    """The argument that marks the padding of the last stack, if the batch has it."""
    return "decoder_attention_mask" if "decoder_input_ids" in arguments else "attention_mask"


def real_tokens(arguments: Arguments, name: str, tokens: torch.Tensor) -> torch.Tensor:
    """For the first two axes of `tokens`, False where the mask `name` marks padding."""
    mask = arguments.get(name)
    if mask is None or mask.shape != tokens.shape[:2]:
        return torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
    return mask.bool()


def random_batch(module: Any, image_processor: Any) -> dict[str, NDArray[Any]]:
    random = np.random.default_rng(0)

    def draw(name: str) -> NDArray[Any]:
        if name.endswith("_ids"):
            return _random_tokens(module.config.get_text_config(), random)
        shape = _shape_of(name, module.config)
        if name == "pixel_values" and image_processor and len(shape) == 3:
            # The config's size is that of the position table, which can be far larger.
            with calling_transformers("the image processor cannot be run"):
                image = image_processor([Image.new("RGB", shape[1:])], return_tensors="pt")
            shape = image[name].shape[1:]
        return random.standard_normal((_TRIAL_SAMPLES, *shape), np.float32)

    return {name: draw(name) for name in required_names(module)}


def _argument(values: NDArray[Any]) -> torch.Tensor:
    values = np.asarray(values)
    # Always a copy, as a model may write to its inputs.
    values = values.astype(np.int64 if values.dtype.kind in "iub" else np.float32)
    return to_torch(values).to(device())


def _teacher_forcing(module: Any, arguments: Arguments) -> Arguments:
    """The input shifted right, so that both stacks have the same padding."""
    if type(module).__name__.endswith(("Classification", "QuestionAnswering")):
        return {}  # These shift it themselves, in the way that they were trained.
    starts = (getattr(module.config, f"{n}_token_id", None) for n in ("decoder_start", "pad"))
    shifted = arguments["input_ids"].roll(1, dims=1)
    shifted[:, 0] = next((token for token in starts if token is not None), 0)
    forcing = {"decoder_input_ids": shifted}
    if "attention_mask" in arguments:
        forcing["decoder_attention_mask"] = arguments["attention_mask"].clone()
    return forcing


def _random_tokens(config: Any, random: np.random.Generator) -> NDArray[np.int64]:
    size = config.vocab_size
    tokens = random.integers(size // 4, size // 2 + 1, (_TRIAL_SAMPLES, _TRIAL_TOKENS))
    end = getattr(config, "eos_token_id", None)
    if isinstance(end, int) and end < size:  # Some heads read only that token.
        tokens[:, -1] = end
    return tokens


def _shape_of(name: str, config: Any) -> tuple[int, ...]:
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    if name == "pixel_values":
        size = getattr(config, "image_size", None) or 224
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        return (*frames, getattr(config, "num_channels", 3), *np.broadcast_to(size, 2).tolist())
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return config.num_mel_bins, 2 * getattr(config, "max_source_positions", 64)
    if name == "input_values":
        return (4000,)
    raise PrunerError(f"a cut cannot be checked, as the shape of the input {name} is not known")
