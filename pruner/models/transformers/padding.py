"""Finds the rows of a layer's input that belong to padding, or trims it from the samples."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch

from pruner.data.request import MASK
from pruner.data.runnable import Inputs
from pruner.errors import PrunerError
from pruner.models.linear import Convolution, LinearForm
from pruner.models.transformers.arguments import Arguments, is_encoder_decoder
from pruner.models.transformers.tracing import TracedTensor

MASKS = ("attention_mask", "decoder_attention_mask")
AUDIO_INPUTS = {"input_features", "input_values"}
"""`unpadded_sound` trims these, unless the model reads their padding too, as Whisper does."""
Order = Literal["samples", "tokens", "flat"]


@dataclass(frozen=True)
class TokenLayout:
    """How the leading axes of a layer's input line up with a mask of `[samples, tokens]`."""

    mask: str | None = None
    """The name of that mask, or None if every row counts."""
    order: Order = "samples"
    """Which axis comes first, or "flat" if samples and tokens are merged into one axis."""

    def real(self, x: torch.Tensor, arguments: Arguments) -> torch.Tensor:
        """Return a copy of `x` without padding. With a mask, its real tokens lie along one axis."""
        if self.mask not in arguments:
            return x.clone(memory_format=torch.contiguous_format)
        mask = self.lined_up(arguments[self.mask])
        if x.shape[: mask.ndim] != mask.shape:
            raise PrunerError("the model lays out its tokens in a way that changes between batches")
        return x[mask.bool()]

    def lined_up(self, mask: torch.Tensor) -> torch.Tensor:
        """Rearrange a mask of `[samples, tokens]` to match the leading axes of the input."""
        mask = mask.flatten(0, -2)  # Each answer of a multiple choice is a sample of its own.
        return {"samples": mask, "tokens": mask.mT, "flat": mask.flatten()}[self.order]


def token_layout(
    value: TracedTensor, form: LinearForm, arguments: Arguments, padded: Collection[str]
) -> TokenLayout | None:
    """Return the layout of a layer's input, or None if it may hold padding in unknown rows.

    `padded` names the attention masks that mark padding in at least one batch.
    """
    name = MASKS["decoder_input_ids" in value.sources]
    is_sound = value.sources & AUDIO_INPUTS and not value.sources & {
        "input_ids",
        "decoder_input_ids",
    }
    if name not in padded or is_sound or not value.sources - {"pixel_values", "pixel_mask"}:
        return TokenLayout()
    leading, mask = value.shape[:-1], arguments[name]
    if isinstance(form, Convolution):
        return None
    for order in get_args(Order):
        layout = TokenLayout(name, order)
        shape = tuple(layout.lined_up(mask).shape)
        if leading[: len(shape)] == shape:
            return layout
    samples = mask.shape[:-1].numel()
    is_pooled = leading in ((samples,), (samples, 1))
    return TokenLayout() if is_pooled else None


def unpadded_sound(module: Any, inputs: Inputs, labels: Any) -> tuple[Inputs, Any]:
    """Trim the padding from one clip, and from its labels if it has one for each frame.

    The model joins many values into each frame, so the mask would not show which frames are real.
    """
    name, mask = module.main_input_name, inputs.get(MASK)
    if mask is None or inputs[name].shape[:2] != mask.shape or not mask.any():
        return inputs, labels
    real = mask[0] != 0
    frames = getattr(module, "_get_feat_extract_output_lengths", None)
    if frames and not is_encoder_decoder(module):
        all_frames, real_frames = (int(frames(torch.tensor(n))) for n in (len(real), real.sum()))
        if np.shape(labels)[1:2] == (all_frames,):
            labels = labels[:, :real_frames]
    return inputs | {name: inputs[name][:, real], MASK: mask[:, real]}, labels
