"""Chooses the weights to keep, and refits them, so that `x @ weights` stays close to `y`.

The mask comes from ADMM (Boža, arXiv 2401.02938), which alternates a ridge solve with a
projection onto the best blocks while the sparsity rises. Conjugate gradients then finish the fit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import tensorflow as tf

from pruner.methods.calibration.moments import Moments
from pruner.weights.groups import Indices

Project = Callable[[tf.Tensor, float], tf.Tensor]
"""Given matrices and a fraction, returns the matrices with their lowest-scoring blocks set to zero.

The fraction, from 0 to 1, says how much of the final sparsity to apply.
"""

_STEPS = 20
_RAMP_STEPS = 19
_PENALTY = 1.0
_RELAXATION = 1.6
USUAL_NOISE, _LEAST_NOISE = 0.1, 0.004
_LEAST_DAMPING = 1e-4
_MOST_ROWS_USED = 0.7  # The damping keeps a fit from using up all the rows' degrees of freedom.

# A small layer can afford to converge; a large one gains next to nothing after the first steps.
_REFIT_STEPS = range(6, 300)
_REFIT_PRODUCTS = 1 << 31


@dataclass(frozen=True)
class LeastSquares:
    """The normal equations `gram @ (scale * weights) = target` of a ridge regression.

    `gram` is `[groups, features, features]`, `scale` is `[groups, features, 1]`, and `target` and
    all weights are `[groups, features, outputs]`. `scale` gives `gram` a unit diagonal, so the
    square of a scaled weight is the error from setting only that weight to zero.
    """

    gram: tf.Tensor
    target: tf.Tensor
    scale: tf.Tensor

    @classmethod
    def damped(cls, moments: Moments, dense: tf.Tensor, noise: float = USUAL_NOISE) -> Self:
        """Set up a ridge regression on `moments`, whose prior is the `dense` weights.

        `noise` is the share of the targets' variance that a good fit leaves unexplained.
        """
        penalty = _damping(moments, max(noise, _LEAST_NOISE))
        gram = moments.xx / moments.count + tf.linalg.diag(penalty[..., 0])
        scale = tf.sqrt(tf.linalg.diag_part(gram))[..., None]
        target = moments.xy / moments.count + penalty * dense
        return cls(gram / scale / tf.linalg.matrix_transpose(scale), target / scale, scale)

    def admm(self, dense: tf.Tensor, project: Project) -> tf.Tensor:
        """Return sparse weights that fit well. The last call of `project` has chosen their mask."""
        inverse = _inverse(self.gram / _PENALTY + _identity_like(self.gram))
        target = self.target / _PENALTY
        sparse, removed = dense * self.scale, tf.zeros_like(dense)
        for step in range(1, _STEPS + 1):
            fitted = inverse @ (target + sparse - removed)
            proposal = sparse + _RELAXATION * (fitted - sparse) + removed
            sparse = project(proposal, 1 - max(1 - step / _RAMP_STEPS, 0) ** 3)
            removed = proposal - sparse
        return sparse / self.scale

    def inverse(self) -> tf.Tensor:
        return _inverse(self.gram)

    def solve(self, rows: Indices) -> tf.Tensor:
        """Return the best weights that use only the input features with the indices `rows`."""
        gram = tf.gather(tf.gather(self.gram, rows, axis=1), rows, axis=2)
        solved = tf.linalg.cholesky_solve(
            tf.linalg.cholesky(gram), tf.gather(self.target, rows, axis=1)
        )
        places = np.full(self.gram.shape[1], len(rows))
        places[rows] = np.arange(len(rows))
        return tf.gather(tf.pad(solved, [(0, 0), (0, 1), (0, 0)]), places, axis=1) / self.scale

    def refit(self, start: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """Return the best weights that are zero outside `mask`, found by conjugate gradients.

        `start` is the first guess, and `mask` has its shape. All outputs are solved at once. The
        number of steps is limited, so the result for a large layer is approximate.
        """
        allowed = tf.cast(mask, start.dtype)
        weights = start * self.scale * allowed
        direction = residual = allowed * (self.target - self.gram @ weights)
        size = _dot(residual, residual)
        negligible = 1e-13 * _dot(self.target, self.target)
        affordable = _REFIT_PRODUCTS // (start.shape.num_elements() * start.shape[1])
        for _ in range(np.clip(affordable, _REFIT_STEPS.start, _REFIT_STEPS.stop)):
            unsolved = size > negligible
            if not tf.reduce_any(unsolved):
                break
            change = allowed * (self.gram @ direction)
            length = tf.where(unsolved, size / _dot(direction, change), 0)
            weights += length * direction
            residual -= length * change
            size, last_size = _dot(residual, residual), size
            direction = residual + tf.where(unsolved, size / last_size, 0) * direction
        return weights / self.scale


def noise_after(moments: Moments, fitted: tf.Tensor) -> float:
    """Estimate the share of the targets' variance that `fitted` would miss on new samples.

    Its error on its own samples is too low, the more so the more weights each output has for each
    row. Generalized cross-validation corrects for that.
    """
    weights_an_output = int(tf.math.count_nonzero(fitted)) / (fitted.shape[0] * fitted.shape[2])
    used = min(weights_an_output / moments.effective_rows, _MOST_ROWS_USED)
    return min(moments.unexplained_share(fitted) / (1 - used) ** 2, 1)


def _damping(moments: Moments, noise: float) -> tf.Tensor:
    """Return the ridge penalty of each input, which falls as the rows outnumber the inputs.

    It includes a typical input's size, or an input that is almost dead would get huge weights.
    """
    squares = moments.mean_squares()
    alive = squares.numpy()[squares > 0]
    typical = float(np.median(alive)) if alive.size else 1.0
    variances = tf.linalg.diag_part(moments.xx)[..., None] / moments.count
    share = noise * squares.shape[1] / moments.effective_rows
    return max(share, _LEAST_DAMPING) * (variances + typical)


def _inverse(matrices: tf.Tensor) -> tf.Tensor:
    return tf.linalg.cholesky_solve(tf.linalg.cholesky(matrices), _identity_like(matrices))


def _identity_like(matrices: tf.Tensor) -> tf.Tensor:
    return tf.linalg.diag(tf.ones_like(matrices[..., 0]))


def _dot(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(a * b, axis=1, keepdims=True)
