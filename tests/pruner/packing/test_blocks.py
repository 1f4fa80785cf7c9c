import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from pruner.packing.blocks import Tiling, find_tiling, join, split


def with_zero_blocks(view, block, sparsity=0.8):
    grid = [-(-size // step) for size, step in zip(view, block, strict=True)]
    kept = np.random.default_rng(0).random(grid) >= sparsity
    return np.kron(kept, np.ones(block, np.uint16))[tuple(map(slice, view))]


@pytest.mark.parametrize(
    ("view", "block"),
    [
        ((64, 96), (1, 1)),
        ((64, 96), (4, 1)),
        ((64, 96), (1, 4)),
        ((250, 131), (16, 16)),
        ((100, 100), (3, 5)),
        ((64, 96), (64, 1)),
        ((32, 32, 3, 3), (4, 4, 1, 1)),
        ((3, 3, 32, 32), (1, 1, 2, 2)),
    ],
)
def test_finds_the_block(view, block):
    words = with_zero_blocks(view, block)
    assert find_tiling(words) == (Tiling(view, block), np.count_nonzero(words))


@pytest.mark.parametrize("block", [(2, 2), (4, 1), (8, 8), (256, 1)])
@pytest.mark.parametrize("stray", [1e-4, 1e-2])
def test_zeros_inside_kept_blocks_do_not_hide_the_block(block, stray):
    words = with_zero_blocks((256, 256), block, sparsity=0.5)
    words[np.random.default_rng(1).random(words.shape) < stray] = 0
    assert find_tiling(words)[0].block == block


@pytest.mark.parametrize(("shape", "view"), [((64, 10, 6), (64, 60)), ((10, 6, 64), (60, 64))])
def test_blocks_may_cross_attention_heads(shape, view):
    assert find_tiling(with_zero_blocks(view, (4, 4)).reshape(shape))[0] == Tiling(view, (4, 4))


@given(arrays(np.uint16, array_shapes(max_dims=4), elements=st.integers(0, 2)), st.data())
def test_join_undoes_split_under_any_tiling(words, data):
    tiling = Tiling(words.shape, tuple(data.draw(st.integers(1, size)) for size in words.shape))
    values, index = split(words, tiling)
    assert values.size == tiling.count_kept(tiling.kept_blocks(words != 0))
    np.testing.assert_array_equal(join(values, index, tiling), words.ravel())
