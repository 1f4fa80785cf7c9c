"""Hands a checkpoint's shards to workers, and gathers their summaries and report rows."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pruner.errors import PrunerError
from pruner.formats.safetensors.shard import Shard
from pruner.formats.safetensors.sharded import Sharded
from pruner.formats.staging import journal_folder
from pruner.masks import allocate
from pruner.masks.ranking import MapFunction
from pruner.masks.targets import allocate_by_magnitude
from pruner.recipes.plan import Plan, Target
from pruner.reporting.build import final_report
from pruner.reporting.progress import WeightCounter
from pruner.reporting.report import Report, TensorReport
from pruner.workflows.shards.cluster import Workers
from pruner.workflows.shards.journal import Journal
from pruner.workflows.shards.tasks import PruneTask, summarise


def write_shards(
    checkpoint: Sharded, staged: Path, plan: Plan, counter: WeightCounter, cluster: Workers | None
) -> Report:
    """Write the shards that `staged` still lacks, on the `cluster` or else in this process."""
    journal = Journal(journal_folder(staged))
    workers: Workers = cluster or (lambda tasks: (task() for task in tasks))
    on_pruned = None if cluster else counter.add
    rows: dict[str, TensorReport] = {}

    def record(shard: Shard, finished: list[TensorReport]) -> None:
        rows.update((row.name, row) for row in finished)
        counter.add(*shard.header.arrays)

    def task_for(shard: Shard, destination: Path) -> PruneTask:
        part = _plan_for(plan, shard)
        amounts = {name: sparsities[name] for name in part.targets.keys() & sparsities.keys()}
        followed = part.targets.keys() - shard.header.arrays.keys()
        other_shards = {name: checkpoint.shard_of[name] for name in followed}
        return PruneTask(shard, part, amounts, other_shards, destination, journal.folder, on_pruned)

    try:
        with checkpoint.copying(staged) as destinations:
            sparsities = _allocate(checkpoint, plan, cluster, journal)
            tasks = []
            for shard, destination in destinations.items():
                if (finished := journal.rows(destination)) is None:
                    tasks.append(task_for(shard, destination))
                else:
                    record(shard, finished)
            shard_at = {destination: shard for shard, destination in destinations.items()}
            with closing(workers(tasks)) as results:
                for destination, finished in results:
                    journal.save_rows(destination, finished)
                    record(shard_at[destination], finished)
            return final_report(plan, rows)
    except PrunerError:
        journal.discard()  # The recipe or the input must change, and then none of this counts.
        raise


def _allocate(
    checkpoint: Sharded, plan: Plan, cluster: Workers | None, journal: Journal
) -> dict[str, float]:
    """Return each tensor's sparsity, from the journal if an earlier run has computed it."""
    if (sparsities := journal.sparsities()) is None:
        if cluster:
            found = allocate(plan, partial(_map_on_cluster, checkpoint, cluster))
        else:
            found = allocate_by_magnitude(plan, checkpoint.read)
        sparsities = {name: float(sparsity) for name, sparsity in found.items()}
        if plan.budget:  # Only a shared budget makes them costly to compute again.
            journal.save_sparsities(sparsities)
    return sparsities


def _map_on_cluster(
    checkpoint: Sharded, cluster: Workers, function: MapFunction, targets: Sequence[Target]
) -> Iterator[Any]:
    groups: dict[Shard, list[Target]] = {}
    for target in targets:
        groups.setdefault(checkpoint.shard_of[target.name], []).append(target)
    return cluster(partial(summarise, shard, group, function) for shard, group in groups.items())


def _plan_for(plan: Plan, shard: Shard) -> Plan:
    """Return the part of the plan that one shard needs, to keep its task small."""
    held = shard.header.arrays
    followers = {name: plan.followers[name] for name in held if name in plan.followers}
    needed = (*held, *followers.values())
    targets = {name: plan.targets[name] for name in needed if name in plan.targets}
    return replace(plan, tensors=(), targets=targets, followers=followers, skipped={})
