from collections import Counter

import numpy as np
import pytest

from pruner.data import Samples, hold_out, thinned
from pruner.data.batches import Batch, in_batches_of
from tests.pruner.models.doubles import joined


def grouped(groups):
    rows = np.arange(len(groups))
    return Samples(in_batches_of(7, [Batch(rows[:, None], rows % 3, groups)]), "evaluation")


@pytest.mark.parametrize("seed", range(5))
def test_every_part_has_whole_groups(seed):
    groups = np.random.default_rng(seed).integers(40, size=400)
    samples = grouped(groups)
    rest, held = hold_out(samples)
    few = thinned(samples, 100)

    assert rest.count + held.count == 400
    assert 25 < held.count <= 50 < few.count <= 100
    for part in (rest, held, few):
        np.testing.assert_array_equal(joined(part.groups), groups[joined(part.inputs)[:, 0]])
        assert Counter(joined(part.groups)).items() <= Counter(groups).items()


def test_a_single_group_is_never_divided():
    samples = grouped(np.zeros(20, int))
    assert [part.count for part in (*hold_out(samples), thinned(samples, 5))] == [20, 0, 20]
