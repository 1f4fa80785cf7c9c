"""Finds samples that are scaled otherwise than the model's training data, such as 0-255 for 0-1.

Two models can agree on such samples while pruning ruins one of them. The evidence is the variance
that the model's first normalization layers stored in training. Data from another domain moves
the standard deviation by a small factor, and a wrong scale by 30 or more.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from pruner.data import Samples, thinned
from pruner.data.batches import in_batches_of
from pruner.data.runnable import ChannelVariances, HasNormalization, Inputs, Runnable
from pruner.errors import PrunerError
from pruner.evaluation.predictions import Array

_SAMPLES = 96
_MIN_VALUES_PER_CHANNEL = 8
_TOO_WIDE, _TOO_NARROW = 12, 1 / 40
"""Ratios of standard deviations, of the samples to the training data."""
_OTHER_UNITS, _MIN_STANDARDISED_CHANNELS = 4, 3
"""Where the samples are standardised, a smaller ratio shows that the training data was not."""
_PIXEL_RANGE = 255
_MIN_SCALED_DEVIATION, _MAX_SCALED_VALUE = 0.05, 10


class WrongScale(NamedTuple):
    indices: tuple[int, ...]
    """Which arrays of a flattened batch are at fault."""
    factor: float
    """Multiplying those arrays by it gives about the variance of the training data."""
    message: str

    def corrected(self, inputs: Inputs) -> Inputs:
        arrays = tf.nest.flatten(inputs)
        for index in self.indices:
            arrays[index] = (arrays[index] * self.factor).astype(np.float32)
        return tf.nest.pack_sequence_as(inputs, arrays)


def find_wrong_scale(model: Runnable, samples: Samples) -> WrongScale | None:
    """Return the fault, if the variances are far off and scaling an input puts them right."""
    if not (isinstance(model, HasNormalization) and samples.count):
        return None
    if not (layers := model.normalization_variances(samples.inputs[0])):
        return None
    with closing(thinned(samples, _SAMPLES)) as few:
        batches: Iterable[Inputs] = few.inputs
        is_too_small = min(x.values_per_channel for x in layers) < _MIN_VALUES_PER_CHANNEL
        if is_too_small and not model.input_spec.batch_size:
            batches = [batch.inputs for batch in in_batches_of(_MIN_VALUES_PER_CHANNEL, few)]
        for layer, ratio in _deviation_ratios(model, batches).items():
            faults = list(_explanations(few, ratio)) if ratio != 1 else []
            if len(faults) > 1:  # Several inputs may share the mistake.
                faults.append(faults[0]._replace(indices=tuple(x.indices[0] for x in faults)))
            for fault in faults:
                # A model refuses scaled token ids, which are then no explanation.
                with suppress(PrunerError):
                    if _deviation_ratios(model, map(fault.corrected, batches)).get(layer) == 1:
                        return fault
    return None


def _deviation_ratios(model: HasNormalization, batches: Iterable[Inputs]) -> dict[int, float]:
    """Return each layer's median ratio over the batches, so that an outlier decides nothing."""
    found: dict[int, list[float]] = {}
    for inputs in batches:
        for index, layer in enumerate(model.normalization_variances(inputs)):
            if layer.values_per_channel >= _MIN_VALUES_PER_CHANNEL:
                found.setdefault(index, []).append(_deviation_ratio(layer))
    return {index: _most_ordinary_median(ratios) for index, ratios in found.items()}


def _most_ordinary_median(ratios: Sequence[float]) -> float:
    """Of the two middle values of an even count, return the one nearer to 1."""
    ordered = sorted(ratios)
    middle = ordered[(len(ordered) - 1) // 2], ordered[len(ordered) // 2]
    return min(middle, key=lambda ratio: abs(np.log(ratio)))


def _deviation_ratio(layer: ChannelVariances) -> float:
    """Return the samples' standard deviation over the stored one if it is far off, and else 1."""
    found, stored = np.broadcast_arrays(layer.found.astype(float), layer.stored.astype(float))
    if np.ptp(stored) == 0 and np.allclose(stored, 1, atol=0.01):
        return 1  # The layer has never seen data.
    wider = _root_ratios(found, stored)
    if _is_standardised(found) and not 1 / _OTHER_UNITS < wider[1] < _OTHER_UNITS:
        return wider[1]
    if min(wider) > _TOO_WIDE:
        return wider[0]
    # A moving average starts at 1, and after a short training all channels still hold some of that.
    learned = stored - min(stored.min(), 1) if layer.is_moving_average else stored
    narrower = _root_ratios(found, learned)
    return narrower[0] if min(narrower) > 0 and max(narrower) < _TOO_NARROW else 1


def _is_standardised(variances: Array) -> bool:
    """Return whether most channels have a variance near 1, which seldom happens by chance."""
    return len(variances) >= _MIN_STANDARDISED_CHANNELS and bool(
        np.mean((variances > 0.5) & (variances < 2)) >= 0.75
    )


def _root_ratios(found: Array, stored: Array) -> tuple[float, float]:
    """Return the ratio of deviations for all channels together, and for the median channel."""
    is_live = (found > 0) & (stored > 0)
    if not is_live.any():
        return 1, 1
    found, stored = found[is_live], stored[is_live]
    return float(np.sqrt(found.sum() / stored.sum())), float(np.sqrt(np.median(found / stored)))


def _explanations(samples: Samples, ratio: float) -> Iterator[WrongScale]:
    """Yield, for each input that holds measurements, the scaling that would explain `ratio`."""
    for index, first in enumerate(tf.nest.flatten(samples.inputs[0])):
        if first.dtype.kind not in "fiu" or not first.size:
            continue
        ranges = [
            (values.min(), values.max(), values.std(dtype=float))
            for values in (tf.nest.flatten(inputs)[index] for inputs in samples.inputs)
        ]
        lows, highs, deviations = np.array(ranges, float).T
        low, high = lows.min(), highs.max()
        looks_scaled = (
            deviations.max() >= _MIN_SCALED_DEVIATION and max(-low, high) <= _MAX_SCALED_VALUE
        )
        if ratio < 1 and not looks_scaled:
            continue  # Samples that hardly vary, such as dark images, are narrow at any scale.
        if ratio > 1 and low >= 0 and _PIXEL_RANGE / 2 < high <= _PIXEL_RANGE:
            advice = "dividing by 255, and any further normalization that training used"
        elif low < 0 and abs(np.median(deviations) - 1) < 0.25:
            advice = "to be in their own units, and not standardised"
        elif ratio < 1 and low >= 0 and high <= 1 and (first.ndim > 2 or ratio < 2 / _PIXEL_RANGE):
            advice = "multiplying by 255, as for a model that rescales its own input"
        else:
            advice = f"{'dividing' if ratio > 1 else 'multiplying'} by about {_times(ratio)}"
        yield WrongScale(
            (index,),
            1 / ratio,
            f"the {samples.purpose} data is not scaled as the model's training data was. Its "
            f"values run from {low:.3g} to {high:.3g}, and by the model's normalization statistics "
            f"they vary {_times(ratio)} times too {'much' if ratio > 1 else 'little'}. "
            f"They probably need {advice}",
        )


def _times(ratio: float) -> str:
    return f"{float(f'{max(ratio, 1 / ratio):.2g}'):,.0f}"
