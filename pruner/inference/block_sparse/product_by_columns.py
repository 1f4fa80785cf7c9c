"""Multiplies by a block-sparse matrix a few columns of blocks at a time.

The input is transposed first, so that all that one block reads is contiguous. That costs two
passes, which very wide layers and low blocks repay, since they copy each input many times.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from pruner.inference.block_sparse.groups import Group

# Gathering copies each input once for every column that reads it. Past this many values the
# copies would leave the cache, so they are made for a few columns at a time.
_MAX_GATHERED = 1 << 19
_COLUMNS_PER_STEP = 8


def multiply(
    x: tf.Tensor,
    groups: Sequence[Group],
    order: tf.Tensor,
    height: int,
    finish: Callable[[tf.Tensor, int], tf.Tensor],
) -> tf.Tensor:
    """Take `[tokens, inputs]`, and return `[tokens, outputs]`.

    `finish(y, axis)` gets the product, whose outputs lie on `axis` and are padded to whole blocks.
    It removes that padding, and adds the bias.
    """
    x = tf.transpose(x)
    inputs, tokens = x.shape[0], _token_count(x)
    if overhang := -inputs % height:
        x = tf.pad(x, [[0, overhang], [0, 0]])
    x = tf.reshape(x, [(inputs + overhang) // height, height, tokens])

    def at_once() -> tf.Tensor:
        return tf.concat([_multiply_columns(group, x) for group in groups], 0)

    def in_steps() -> tf.Tensor:
        return tf.concat([part for group in groups for part in _multiply_in_steps(group, x)], 0)

    gathered_per_token = sum(rows.shape.num_elements() for _, rows in groups) * height
    fits = tokens <= _MAX_GATHERED // max(gathered_per_token, 1)
    if tf.is_tensor(fits):
        columns = tf.cond(fits, at_once, in_steps)
    else:
        columns = at_once() if fits else in_steps()
    if len(groups) > 1:
        columns = tf.gather(columns, order)
    y = tf.reshape(columns, [order.shape[0] * groups[0][0].shape[1], tokens])
    # With the transpose last, it cancels against that of a following layer of this kind.
    return tf.transpose(finish(y, 0))


def _multiply_columns(group: Group, x: tf.Tensor) -> tf.Tensor:
    """Take `[rows, height, tokens]`, and return `[columns, width, tokens]`."""
    blocks, rows = group
    columns, width, reads = blocks.shape
    if not reads:
        return tf.zeros([columns, width, _token_count(x)], x.dtype)
    return tf.matmul(blocks, tf.reshape(tf.gather(x, rows), [columns, reads, _token_count(x)]))


def _multiply_in_steps(group: Group, x: tf.Tensor) -> list[tf.Tensor]:
    """Like `_multiply_columns`, in a loop. Columns that fill no whole step give a second part."""
    columns, width, reads = group[0].shape
    steps, left_over = divmod(columns, _COLUMNS_PER_STEP)
    if steps < 2 or not reads:
        return [_multiply_columns(group, x)]
    looped = columns - left_over
    products = tf.map_fn(
        lambda step: _multiply_columns(step, x),
        tuple(tf.reshape(t[:looped], [steps, _COLUMNS_PER_STEP, *t.shape[1:]]) for t in group),
        fn_output_signature=x.dtype,
        parallel_iterations=1 if tf.executing_eagerly() else 2,
    )
    parts = [tf.reshape(products, [looped, width, _token_count(x)])]
    if left_over:
        parts.append(_multiply_columns((group[0][looped:], group[1][looped:]), x))
    return parts


def _token_count(x: tf.Tensor) -> int | tf.Tensor:
    return tf.shape(x)[-1] if x.shape[-1] is None else x.shape[-1]
