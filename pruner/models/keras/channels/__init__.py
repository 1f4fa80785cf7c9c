"""How channels pass through a Keras model, and how they are cut out of it.

`finding` walks the graph and hands each `Call` to the rule for its kind of layer. The rules, in
`kernels`, `attention`, `elementwise`, `norms` and `shapes`, write what they know in a `Ledger`.
The groups are read from that, and so are the configs with which `cutting` builds a narrower copy.
"""

from pruner.models.keras.channels.cutting import cut_model
from pruner.models.keras.channels.finding import find_groups

__all__ = ["cut_model", "find_groups"]
