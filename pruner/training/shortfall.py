"""Says why a run has left its model denser than the recipe asks."""

from collections.abc import Iterator

from pruner.training.masking import Masking


def shortfalls(masking: Masking, step: int) -> Iterator[str]:
    """Describe what is missing if training stops after `step` steps."""
    timetable, sparsity = masking.timetable, masking.sparsity()
    reached = f"training reached {sparsity:.1%} sparsity at step {step}"
    update = timetable.last_update(step)
    if timetable.ramp and (update < 0 or timetable.sparsity_at(update)(1.0) < 1):
        yield f"{reached}, before `ramp` gave 1; train for longer, or make it rise sooner"
    elif not timetable.ramp and step < timetable.end:
        yield (
            f"{reached}, before the schedule ends at step {timetable.end}; train for longer "
            "(EarlyStopping has start_from_epoch), or lower the schedule's end_step"
        )
    elif sparsity == 0:
        yield (
            "no weight was removed: a threshold must be above the lowest block score, "
            "and keep_zeros needs a model that is already pruned"
        )
