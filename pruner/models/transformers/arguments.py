"""Turns a batch into the arguments of a module, and tells its samples from their padding."""

import inspect
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from pruner.data.runnable import Inputs
from pruner.errors import PrunerError
from pruner.models.transformers.library import calling_transformers
from pruner.models.transformers.tensors import device, to_numpy, to_torch

Arguments = dict[str, Any]

CANNOT_RUN = "the model cannot run on these samples"

# Arguments that take tensors, but hold no part of a sample. SAM's `input_labels` are no targets.
_NOT_SAMPLE_DATA = re.compile(
    r"^(?!input_).*labels?$|^(start|end)_positions$|cache|past_key|_outputs$|to_keep"
)
_NO_TOKEN = -1
_CHARACTERS = 256  # For a model without a vocabulary, which reads code points.
_TRIAL_SAMPLES, _TRIAL_TOKENS, _TRIAL_CHOICES = 2, 8, 2

_signature = cache(inspect.signature)


def accepted_names(module: Any) -> list[str]:
    """Return the names of the arrays that the model takes, from the signature of its `forward`."""
    parameters = dict(_parameters(module))
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        parameters |= _parameters(module.base_model)  # A head hands these on.
    return [
        name
        for name, parameter in parameters.items()
        if ("Tensor" in str(parameter.annotation) or parameter.annotation is parameter.empty)
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        and not _NOT_SAMPLE_DATA.search(name)
    ]


def required_names(module: Any) -> list[str]:
    """Return the names of the arrays that every batch must hold."""
    if has_two_towers(module):
        return ["input_ids", "pixel_values"]
    names = [module.main_input_name]
    # Only a decoder of text can be given the encoder's tokens in place of its own input.
    if is_encoder_decoder(module) and (names != ["input_ids"] or hasattr(module, "audio_encoder")):
        names.append("decoder_input_ids")
    elif "decoder_input_values" in _parameters(module):
        names.append("decoder_input_values")
    return names


def is_encoder_decoder(module: Any) -> bool:
    """Whether the model is an encoder-decoder."""
    return "decoder_input_ids" in _parameters(module)


def has_two_towers(module: Any) -> bool:
    """Whether the model compares texts with images, as CLIP does."""
    return {"input_ids", "pixel_values"} <= {*_parameters(module)} and not module.can_generate()


def text_config(module: Any) -> Any:
    """Return the config of the part that reads `input_ids`. MusicGen has two parts with tokens."""
    return getattr(module.config, "text_encoder", None) or module.config.get_text_config()


def vision_or_audio_config(module: Any) -> Any:
    """Return the config of the part that reads images or sound."""
    config = module.config
    return getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config


def arguments_for(module: Any, inputs: Inputs) -> Arguments:
    """Convert a batch of arrays to the keyword arguments of the module's `forward`."""
    batch = inputs if isinstance(inputs, Mapping) else {module.main_input_name: inputs}
    if missing := [name for name in required_names(module) if name not in batch]:
        raise PrunerError(f"{type(module).__name__} needs an input named {missing[0]}")
    arguments = {
        name: _argument(name, batch[name]) for name in accepted_names(module) if name in batch
    }
    with calling_transformers(CANNOT_RUN):
        return completed_arguments(module, arguments)


def completed_arguments(module: Any, tensors: Mapping[str, torch.Tensor]) -> Arguments:
    """Add the decoder's inputs and the options with which every model is run."""
    arguments: Arguments = dict(tensors)
    if {"input_ids", "attention_mask"} <= tensors.keys() and _reads_last_token(module):
        is_padding = tensors["attention_mask"] == 0
        arguments["input_ids"] = tensors["input_ids"].masked_fill(
            is_padding, _padding_token(module)
        )
    if is_encoder_decoder(module) and "decoder_input_ids" not in arguments:
        arguments |= _teacher_forcing(module, arguments)
    if "use_cache" in _parameters(module):
        arguments["use_cache"] = False
    return arguments | {"return_dict": True}


def decoder_tokens(module: Any, labels: NDArray[Any]) -> NDArray[Any]:
    """Return the input with which an encoder-decoder predicts `labels`."""
    tokens = to_numpy(_shifted_right(module, torch.tensor(labels, dtype=torch.int64)))
    return np.where(tokens < 0, _padding_token(module) or 0, tokens)


def with_hidden_states(module: Any, arguments: Arguments) -> Arguments:
    """Ask for the hidden states too, unless the model has no such option, as a codec may not."""
    parameters = _parameters(module)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    has_option = takes_any or "output_hidden_states" in parameters
    return arguments | {"output_hidden_states": True} if has_option else arguments


def allow_any_padding(module: Any) -> None:
    """Give a causal classifier whose config names no padding token one that no sample holds.

    Without one it takes no batches, and a real token would be skipped where a sample ends in it.
    """
    if not _reads_last_token(module):
        return
    config, token = text_config(module), _padding_token(module)
    if token is None or not 0 <= token < module.get_input_embeddings().weight.shape[0]:
        config.pad_token_id = _NO_TOKEN
        module.get_input_embeddings().register_forward_pre_hook(_embeddable)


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
    """Return a small seeded batch of the inputs that the model cannot do without."""
    random = np.random.default_rng(0)

    def draw(name: str) -> NDArray[Any]:
        if name.endswith("_ids"):
            tokens = _random_tokens(text_config(module), random)
            if type(module).__name__.endswith("MultipleChoice"):
                return np.stack([np.roll(tokens, n, 0) for n in range(_TRIAL_CHOICES)], axis=1)
            return tokens
        shape = _shape_of(name, vision_or_audio_config(module))
        if name == "pixel_values" and image_processor and len(shape) == 3:
            # The config's size is that of the position table, which can be far larger.
            with calling_transformers("the image processor cannot be run"):
                blank = Image.new("L" if shape[0] == 1 else "RGB", shape[1:])
                image = image_processor([blank], return_tensors="pt")
            shape = image[name].shape[1:]
        return random.standard_normal((_TRIAL_SAMPLES, *shape), np.float32)

    return {name: draw(name) for name in required_names(module)}


def _argument(name: str, values: NDArray[Any]) -> torch.Tensor:
    values = np.asarray(values)
    integer_kinds = "iub" if name.endswith("attention_mask") else "iu"
    other_type = bool if values.dtype == bool else np.float32
    # Always a copy, as a model may write to its inputs.
    values = values.astype(np.int64 if values.dtype.kind in integer_kinds else other_type)
    return to_torch(values).to(device())


def _parameters(module: Any) -> dict[str, inspect.Parameter]:
    """Return the parameters of the module's `forward`, without `self`."""
    return dict(list(_signature(type(module).forward).parameters.items())[1:])


def _reads_last_token(module: Any) -> bool:
    """A causal classifier takes the last token that is not the config's padding token."""
    is_classifier = type(module).__name__.endswith("ForSequenceClassification")
    finds_padding = hasattr(module, "score") or _padding_token(module) in (None, _NO_TOKEN)
    return is_classifier and module.main_input_name == "input_ids" and finds_padding


def _padding_token(module: Any) -> int | None:
    return getattr(text_config(module), "pad_token_id", None)


def _embeddable(_: Any, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return (args[0].clamp(min=0), *args[1:])


def _teacher_forcing(module: Any, arguments: Arguments) -> Arguments:
    """Give the decoder the encoder's tokens, shifted right as the model shifts its labels."""
    if type(module).__name__.endswith(("Classification", "QuestionAnswering")):
        return {}  # These shift them themselves, in the way that they were trained.
    forcing = {"decoder_input_ids": _shifted_right(module, arguments["input_ids"])}
    if "attention_mask" in arguments:
        forcing["decoder_attention_mask"] = arguments["attention_mask"].clone()
    return forcing


def _shifted_right(module: Any, tokens: torch.Tensor) -> Any:
    if hasattr(module, "prepare_decoder_input_ids_from_labels"):
        return module.prepare_decoder_input_ids_from_labels(tokens.clone())
    # It has no head, or shifts in this way inside `forward`.
    start = getattr(module.config, "decoder_start_token_id", None)
    shifted = tokens.roll(1, dims=1)
    shifted[:, 0] = (_padding_token(module) or 0) if start is None else start
    return shifted


def _random_tokens(config: Any, random: np.random.Generator) -> NDArray[np.int64]:
    size = getattr(config, "vocab_size", _CHARACTERS)
    tokens = random.integers(size // 4, size // 2 + 1, (_TRIAL_SAMPLES, _TRIAL_TOKENS))
    end = getattr(config, "eos_token_id", None)
    if isinstance(end, int) and end < size:  # Some heads read only that token.
        tokens[:, -1] = end
    return tokens


def _shape_of(name: str, config: Any) -> tuple[int, ...]:
    if name == "pixel_values":
        if not hasattr(config, "image_size"):
            config = getattr(config, "backbone_config", None) or config
        size = getattr(config, "image_size", None) or getattr(config, "input_size", None) or 224
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        return (*frames, getattr(config, "num_channels", 3), *np.broadcast_to(size, 2).tolist())
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return config.num_mel_bins, 2 * getattr(config, "max_source_positions", 64)
    if name == "input_values":
        return (4000,)
    raise PrunerError(f"a cut cannot be checked, as the shape of the input {name} is not known")
