"""The work on one shard. A task may run on any machine, and more than once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

from numpy.typing import NDArray

from pruner.formats.safetensors.shard import Shard
from pruner.formats.staging import sync
from pruner.masks.ranking import MapFunction
from pruner.masks.targets import scores_from
from pruner.methods.magnitude import StreamingMagnitudePruning
from pruner.recipes.plan import Plan, Target
from pruner.reporting.report import TensorReport


def summarise(shard: Shard, targets: Sequence[Target], function: MapFunction) -> Any:
    """Summarise the scores of a shard's tensors, as in a histogram, for global allocation."""
    return function(targets, scores_from(shard.read))


@dataclass(frozen=True)
class PruneTask:
    """Writes a pruned shard, which appears whole or not at all."""

    shard: Shard
    plan: Plan
    sparsities: dict[str, float]
    other_shards: Mapping[str, Shard]
    """The shard of each pruned weight that lies elsewhere, but has a tied copy in this shard."""
    destination: Path
    scratch: Path
    on_pruned: Callable[[str], None] | None

    def __call__(self) -> tuple[Path, list[TensorReport]]:
        pruning = StreamingMagnitudePruning(self.plan, self._read, self.sparsities, self.on_pruned)
        # A unique name, because an earlier attempt at this task may still be writing.
        draft = self.scratch / f"{uuid4().hex}.draft"
        try:
            self.shard.write_copy(draft, {*self.plan.targets, *self.plan.followers}, pruning.pruned)
            sync(draft)
            draft.replace(self.destination)
        finally:
            draft.unlink(missing_ok=True)
        sync(self.destination.parent)
        return self.destination, list(pruning.rows.values())

    def _read(self, name: str) -> NDArray[Any]:
        return self.other_shards.get(name, self.shard).read(name)
