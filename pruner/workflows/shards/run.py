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
from pruner.workflows.shards.tasks import Prune, Summarise


def write_shards(
    checkpoint: Sharded, staged: Path, plan: Plan, counter: WeightCounter, cluster: Workers | None
) -> Report:
    """Write the shards that `staged` still lacks, on the `cluster` or else in this process."""
    journal = Journal(journal_folder(staged))
    workers: Workers = cluster or (lambda tasks: (task() for task in tasks))
    rows: dict[str, TensorReport] = {}

    def record(shard: Shard, finished: list[TensorReport]) -> None:
        rows.update((row.name, row) for row in finished)
        counter.add(*shard.header.arrays)

    try:
        with checkpoint.copying(staged) as destinations:
            shares = _shares(checkpoint, plan, cluster, journal)
            tasks = []
            for shard, destination in destinations.items():
                if (finished := journal.rows(destination)) is not None:
                    record(shard, finished)
                    continue
                part = _part_of(plan, shard)
                own = {name: shares[name] for name in part.targets.keys() & shares.keys()}
                on_pruned = None if cluster else counter.add
                leaders = part.targets.keys() - shard.header.arrays.keys()
                elsewhere = {name: checkpoint.shard_of[name] for name in leaders}
                tasks.append(
                    Prune(shard, part, own, elsewhere, destination, journal.folder, on_pruned)
                )
            shard_at = {destination: shard for shard, destination in destinations.items()}
            with closing(workers(tasks)) as results:
                for destination, finished in results:
                    journal.note_rows(destination, finished)
                    record(shard_at[destination], finished)
            return final_report(plan, rows)
    except PrunerError:
        journal.discard()  # The recipe or the input must change, and then none of this counts.
        raise


def _shares(
    checkpoint: Sharded, plan: Plan, cluster: Workers | None, journal: Journal
) -> dict[str, float]:
    if (shares := journal.shares()) is None:
        if cluster:
            found = allocate(plan, partial(_map_on_cluster, checkpoint, cluster))
        else:
            found = allocate_by_magnitude(plan, checkpoint.read)
        shares = {name: float(share) for name, share in found.items()}
        if plan.budget:  # Otherwise they cost nothing.
            journal.note_shares(shares)
    return shares


def _map_on_cluster(
    checkpoint: Sharded, cluster: Workers, function: MapFunction, targets: Sequence[Target]
) -> Iterator[Any]:
    groups: dict[Shard, list[Target]] = {}
    for target in targets:
        groups.setdefault(checkpoint.shard_of[target.name], []).append(target)
    return cluster(Summarise(shard, own, function) for shard, own in groups.items())


def _part_of(plan: Plan, shard: Shard) -> Plan:
    """A task takes only the targets it needs, or the tasks together would grow with the square."""
    held = shard.header.arrays
    followers = {name: plan.followers[name] for name in held if name in plan.followers}
    needed = (*held, *followers.values())
    targets = {name: plan.targets[name] for name in needed if name in plan.targets}
    return replace(plan, tensors=(), targets=targets, followers=followers, skipped={})
