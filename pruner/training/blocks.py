"""Reads masks back from weights, for runs that resume from Keras's files, which hold no masks."""

import math

import tensorflow as tf

from pruner.masks import lowest_kept
from pruner.masks.arrays import on_host
from pruner.training.masking import Masking


def restore_masks(masking: Masking, step: int) -> bool:
    """Set the masks that a run had after `step` steps, if the weights can be from such a run."""
    timetable, budget = masking.timetable, masking.planned.plan.budget
    update = timetable.last_update(step)
    if update < 0:
        return True
    scores = {name: masking.scores(name, already_masked=True) for name in masking.targets}
    decaying = bool(timetable.decay_at(update) > 0)

    kept, missing, surplus = {}, 0, 0
    for name, selected in masking.select(scores, update).items():
        target, nonzero = masking.targets[name], scores[name] > 0
        # Selecting again tells removed blocks from kept ones that happen to be zero. A budget
        # is met only to the nearest block, and a second selection may round the other way.
        kept[name] = nonzero if target.in_budget else nonzero | selected
        due, found = (target.grid.weights_in(~on_host(k)) for k in (selected, kept[name]))
        surplus += masking.removed(name) - due
        if decaying or target.options.threshold is not None:
            due = min(due, 1)  # How many blocks a threshold removed depends on the past.
        missing += due - found if target.in_budget else max(0, due - found)
    rounding = max((math.prod(target.grid.block) for target in budget), default=0)
    if missing > rounding:
        return False
    if surplus <= rounding and not masking.planned.plan.recipe.keep_zeros:
        masking.holds_zeros.assign(False)  # They are this run's own.
    for name, target in masking.targets.items():
        threshold = target.options.threshold or lowest_kept(scores[name], kept[name])
        masking.keep(name, kept[name], threshold)
    return True


def release_revived(masking: Masking) -> bool:
    """Stop counting removed weights that are no longer zero, and say whether there were any."""
    before = masking.sparsity()
    for name, mask in masking.masks.items():
        mask.assign(mask.read_value() | tf.not_equal(masking.weights(name), 0))
    return masking.sparsity() < before
