"""Structured pruning of Keras models: finds the channels that depend on each other, and cuts them.

`finding` goes through the model's graph, and hands each call of a layer to the rule for that kind
of layer. The rules lie in `kernels`, `attention`, `recurrent`, `elementwise`, `norms` and `shapes`.
They record in `ChannelDependencies` which channels must be cut together, and which must stay. The
groups follow from that record, and so do the configs from which `cutting` builds a narrower copy.
"""

from pruner.models.keras.channels.cutting import cut_model
from pruner.models.keras.channels.finding import find_groups

__all__ = ["cut_model", "find_groups"]
