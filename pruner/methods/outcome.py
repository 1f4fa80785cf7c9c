"""What a one-shot run has decided, before any weight is changed."""

from dataclasses import dataclass

import tensorflow as tf

from pruner.masks import zero_blocks
from pruner.recipes.plan import Plan
from pruner.reporting.report import Report


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    report: Report
    kept: dict[str, tf.Tensor]
    """The blocks to keep of each target."""
    refitted: dict[str, tf.Variable]
    """New values for kernels and their biases."""

    @property
    def changed(self) -> list[str]:
        return list(self.kept | self.refitted)

    def updated(self, name: str, values: tf.Tensor) -> tf.Tensor:
        """What becomes of `values`, which are those of a weight or of a stored average of it."""
        if name in self.refitted:
            return tf.cast(self.refitted[name].value(), values.dtype)
        return zero_blocks(self.kept[name], values, self.plan.targets[name].grid)
