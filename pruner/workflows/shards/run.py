"""Hands a checkpoint's shards to workers, and gathers their summaries and report rows."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from pruner.errors import PrunerError
from pruner.formats.safetensors.file import SafetensorsFile
from pruner.formats.safetensors.sharded import Sharded
from pruner.formats.staging import journal_folder
from pruner.masks import allocate
from pruner.masks.ranking import Question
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

    def record(finished: list[TensorReport]) -> None:
        rows.update((row.name, row) for row in finished)
        counter.add(*(row.name for row in finished))

    try:
        with checkpoint.copying(staged) as destinations:
            shares = _shares(checkpoint.shards, plan, workers, journal)
            tasks = []
            for shard, destination in destinations.items():
                if (finished := journal.rows(destination)) is not None:
                    record(finished)
                    continue
                part = _part_of(plan, shard)
                own = {name: shares[name] for name in part.targets.keys() & shares.keys()}
                on_pruned = None if cluster else counter.add
                tasks.append(Prune(shard, part, own, destination, journal.folder, on_pruned))
            with closing(workers(tasks)) as results:
                for destination, finished in results:
                    journal.note_rows(destination, finished)
                    record(finished)
            return final_report(plan, rows)
    except PrunerError:
        journal.discard()  # The recipe or the input must change, and then none of this counts.
        raise


def _shares(
    shards: Sequence[SafetensorsFile], plan: Plan, workers: Workers, journal: Journal
) -> dict[str, float]:
    def survey(question: Question, targets: Sequence[Target]) -> Iterator[Any]:
        groups: dict[SafetensorsFile, list[Target]] = {}
        for target in targets:
            groups.setdefault(shard_of[target.name], []).append(target)
        return workers(Summarise(shard, own, question) for shard, own in groups.items())

    if (shares := journal.shares()) is None:
        shard_of = {name: shard for shard in shards for name in shard.header.arrays}
        shares = {name: float(share) for name, share in allocate(plan, survey).items()}
        if plan.budget:  # Otherwise they cost nothing.
            journal.note_shares(shares)
    return shares


def _part_of(plan: Plan, shard: SafetensorsFile) -> Plan:
    """A task takes only its own targets, or the tasks together would grow with the square."""
    targets = {name: plan.targets[name] for name in shard.header.arrays if name in plan.targets}
    return replace(plan, tensors=(), targets=targets, skipped={})
