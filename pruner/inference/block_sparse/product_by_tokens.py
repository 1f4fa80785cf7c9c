"""Multiplies by a block-sparse matrix a few tokens at a time.

Each step gathers the inputs that every column of blocks reads, and runs one batched product per
group of columns. Nothing is transposed, and a step's copies stay in the cache. This is the faster
way unless one token alone needs many copies, or the blocks are so low that the copies are tiny.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from pruner.inference.block_sparse.groups import Group

_MAX_GATHERED = 1 << 20
_MIN_TOKENS_PER_STEP, _MAX_TOKENS_PER_STEP = 64, 128
_MIN_BLOCK_HEIGHT = 16


def suits(groups: Sequence[Group], height: int) -> bool:
    """Return whether this way of multiplying is faster for these blocks than going by columns."""
    return height >= _MIN_BLOCK_HEIGHT and _tokens_per_step(groups) >= _MIN_TOKENS_PER_STEP


def multiply(
    x: tf.Tensor,
    groups: Sequence[Group],
    order: tf.Tensor,
    height: int,
    finish: Callable[[tf.Tensor, int], tf.Tensor],
) -> tf.Tensor:
    """Take `[tokens, inputs]`, and return `[tokens, outputs]`.

    `finish(y, axis)` gets part of the product, whose outputs lie on `axis` and are padded to whole
    blocks. It removes that padding, and adds the bias.
    """
    tokens = tf.shape(x)[0] if x.shape[0] is None else x.shape[0]
    overhang = -x.shape[1] % height
    row_count = (x.shape[1] + overhang) // height
    limit = _tokens_per_step(groups)

    def make_step(size: int | tf.Tensor, is_repeated: bool) -> Callable[[tf.Tensor], tf.Tensor]:
        """Return a function that multiplies `size` tokens, with its indices computed once."""
        token = tf.range(size)[:, None]
        sources = [token * row_count + tf.cast(rows, tf.int32)[:, None] for _, rows in groups]
        kernels = [tf.transpose(b, [0, 2, 1]) if is_repeated else b for b, _ in groups]

        def step(part: tf.Tensor) -> tf.Tensor:
            part = tf.reshape(part, [size * row_count, height])
            products = []
            for (blocks, _), kernel, source in zip(groups, kernels, sources, strict=True):
                columns, width, reads = blocks.shape
                if reads:
                    gathered = tf.reshape(tf.gather(part, source), [columns, size, reads])
                    products.append(tf.matmul(gathered, kernel, transpose_b=not is_repeated))
                else:
                    products.append(tf.zeros([columns, size, width], x.dtype))
            by_column = tf.concat(products, 0)
            if len(groups) > 1:
                by_column = tf.gather(by_column, order)
            by_token = tf.transpose(by_column, [1, 0, 2])
            return finish(tf.reshape(by_token, [size, order.shape[0] * width]), 1)

        return step

    def at_once() -> tf.Tensor:
        return make_step(tokens, False)(tf.pad(x, [[0, 0], [0, overhang]]) if overhang else x)

    def in_steps() -> tf.Tensor:
        steps = (tokens + limit - 1) // limit
        size = (tokens + steps - 1) // steps
        padded = tf.pad(x, [[0, steps * size - tokens], [0, overhang]])
        parts = tf.reshape(padded, [steps, size, row_count * height])
        y = tf.map_fn(
            make_step(size, True), parts, parallel_iterations=1 if tf.executing_eagerly() else 2
        )
        return tf.reshape(y, [steps * size, -1])[:tokens]

    if tf.is_tensor(tokens):
        return tf.cond(tokens <= limit, at_once, in_steps)
    return at_once() if tokens <= limit else in_steps()


def _tokens_per_step(groups: Sequence[Group]) -> int:
    gathered_per_token: int = sum(blocks.shape[0] * blocks.shape[2] for blocks, _ in groups)
    return min(_MAX_GATHERED // max(gathered_per_token, 1), _MAX_TOKENS_PER_STEP)
