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
from pruner.methods.magnitude import MagnitudePruning
from pruner.recipes.plan import Plan, Target
from pruner.reporting.report import TensorReport


@dataclass(frozen=True)
class Summarise:
    """Applies one of allocation's map functions to the scores of a shard's targets."""

    shard: Shard
    targets: Sequence[Target]
    function: MapFunction

    def __call__(self) -> Any:
        return self.function(self.targets, scores_from(self.shard.read))


@dataclass(frozen=True)
class Prune:
    """Writes a pruned shard, which appears whole or not at all."""

    shard: Shard
    plan: Plan
    shares: dict[str, float]
    elsewhere: Mapping[str, Shard]
    """The shard of each target that is not in this one, but has a follower in it."""
    destination: Path
    scratch: Path
    on_pruned: Callable[[str], None] | None

    def __call__(self) -> tuple[Path, list[TensorReport]]:
        pruning = MagnitudePruning(self.plan, self._read, self.shares, self.on_pruned)
        # A name of its own, because a worker that was given up for dead may still be writing.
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
        return self.elsewhere.get(name, self.shard).read(name)
