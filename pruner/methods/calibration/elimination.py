"""Removes a layer's input units greedily, by what each costs once the others are refitted.

With `H` the inputs' Gram matrix, `W` the best weights and `M` the metric on the outputs, removing
the rows `r` costs `tr(W[r]ᵀ (H⁻¹[r, r])⁻¹ W[r] M)`, as in Optimal Brain Surgeon (Hassibi and Stork,
1992) and ZipLM (Kurtić et al., arXiv 2302.04089). `H⁻¹` and `W` then follow by a Schur complement.
"""

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from pruner.masks.units import select_units
from pruner.methods.calibration.solver import LeastSquares
from pruner.methods.importance import OutputMetric
from pruner.weights.groups import Indices

_ROUNDS_TO_HALVE = 12
_MOST_COST_RISE = 4
"""Limits the harm of removing several units in one round, each scored as if it alone were removed.

A unit stays for a later round if, once the units before it are gone, it costs more than this many
times the highest score of the round.
"""


def removal_costs(
    problem: LeastSquares, owners: Indices, units: int, metric: OutputMetric, keep: int = 0
) -> NDArray[np.float64]:
    """Return an array of `[units]` with the error that removing each unit adds.

    Units are removed greedily until `keep` are left, and those get infinity. `owners` has the shape
    `[features]`, and gives the unit that each row of the weights belongs to, or -1 for none. The
    errors are means over the calibration data, weighted by `metric`. They are sorted before they
    are assigned, so that they rise in the order of removal.
    """
    inverse = problem.inverse()
    weights = inverse @ metric.applied_to(problem.target)
    left, order, costs = np.arange(units), [], []
    while len(left) > keep:
        rows = _rows_of(owners, left)
        scores = _single_removal_costs(inverse, weights, rows)
        staying = max(keep, int(len(left) * 0.5 ** (1 / _ROUNDS_TO_HALVE)))
        going = np.flatnonzero(~select_units(scores, staying).numpy())
        going = going[np.argsort(scores.numpy()[going], kind="stable")]
        in_turn = _costs_in_turn(inverse, weights, rows[going])
        is_cheap = ~(in_turn > _MOST_COST_RISE * max(scores.numpy()[going[-1]], in_turn[0]))
        going = going[is_cheap]
        gone = rows[going][rows[going] >= 0]
        inverse, weights = _without(inverse, weights, gone)
        costs += list(in_turn[is_cheap])
        order += list(left[going])
        left, owners = np.delete(left, going), np.delete(owners, gone)
    result = np.full(units, np.inf)
    # Strictly rising, so that units which cost the same, such as dead ones, keep their order.
    result[order] = np.sort(costs) * (1 + 1e-9 * np.arange(len(costs)))
    return result


def _rows_of(owners: Indices, units: Indices) -> Indices:
    """Return the rows of each unit as `[units, most rows]`, padded with -1."""
    by_owner = np.argsort(owners, kind="stable")
    starts, stops = (np.searchsorted(owners[by_owner], units, side) for side in ("left", "right"))
    places = starts[:, None] + np.arange(max(1, np.max(stops - starts)))
    return np.where(places < stops[:, None], np.append(by_owner, -1).take(places, mode="clip"), -1)


def _single_removal_costs(inverse: tf.Tensor, weights: tf.Tensor, rows: Indices) -> tf.Tensor:
    """Return what removing each unit alone would cost."""
    if not weights.shape[1]:
        return tf.zeros(len(rows))
    real, rows = (rows >= 0).astype(weights.dtype.as_numpy_dtype), np.maximum(rows, 0)
    pairs = rows[:, :, None] * inverse.shape[1] + rows[:, None, :]
    blocks = tf.gather(tf.reshape(inverse, [len(inverse), -1]), pairs, axis=1)
    blocks = blocks * (real[:, :, None] * real[:, None, :]) + tf.linalg.diag(1 - real)
    unit_weights = tf.gather(weights, rows, axis=1) * real[:, :, None]
    products = tf.matmul(unit_weights, unit_weights, transpose_b=True)
    return tf.abs(tf.reduce_sum(tf.linalg.inv(blocks) * products, [0, 2, 3]))


def _costs_in_turn(inverse: tf.Tensor, weights: tf.Tensor, rows: Indices) -> NDArray[np.float64]:
    """Return what each unit of `rows`, as `_rows_of` gives them, costs after those before it."""
    gone, costs = rows[rows >= 0], np.zeros(rows.shape)
    factor = tf.linalg.cholesky(tf.gather(tf.gather(inverse, gone, axis=1), gone, axis=2))
    lost = tf.linalg.triangular_solve(factor, tf.gather(weights, gone, axis=1))
    costs[rows >= 0] = tf.reduce_sum(tf.square(lost), [0, 2]).numpy()
    return np.asarray(costs.sum(axis=1))


def _without(inverse: tf.Tensor, weights: tf.Tensor, gone: Indices) -> tuple[tf.Tensor, tf.Tensor]:
    """Remove the rows `gone`, and return the new inverse and the new best weights."""
    rest = np.delete(np.arange(inverse.shape[1]), gone)
    strip = tf.gather(inverse, gone, axis=1)
    factor = tf.linalg.cholesky(tf.gather(strip, gone, axis=2))
    links = tf.linalg.triangular_solve(factor, tf.gather(strip, rest, axis=2))
    lost = tf.linalg.triangular_solve(factor, tf.gather(weights, gone, axis=1))
    inverse = tf.gather(tf.gather(inverse, rest, axis=1), rest, axis=2)
    return (
        inverse - tf.matmul(links, links, transpose_a=True),
        tf.gather(weights, rest, axis=1) - tf.matmul(links, lost, transpose_a=True),
    )
