"""Finds the groups of neurons, channels or heads that can be cut from a Hugging Face model.

Candidates come from the model's config and from a trace of a forward pass. Each is tested on one
batch: removing some of its units must give the same outputs as zeroing the weights that read them.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

import numpy as np
from numpy.linalg import norm

from pruner.errors import PrunerError
from pruner.models.transformers.config_groups import config_groups
from pruner.models.transformers.group_members import Candidate
from pruner.models.transformers.network import Network
from pruner.models.transformers.resizing import cut_network, silenced_network
from pruner.models.transformers.single_samples import Outputs
from pruner.models.transformers.traced_groups import traced_candidates
from pruner.models.transformers.tracing import ModuleTrace
from pruner.weights.groups import Group

Run = Callable[[Network], Outputs]
"""Gives a network's outputs for one fixed batch."""

_NO_HEAD_SIZE = "config.json cannot state fewer heads of the same size"
_NOT_STATED = "config.json cannot state this width"
_HEADS_NOT_FOUND = "a trace of the model does not show which tensors belong to each head"
_TRIAL_FAILED = "a trial cut did not give the outputs of the model with those units silenced"


def find_groups(network: Network, trace: ModuleTrace, run: Run) -> list[Group]:
    """Return all groups. One that cannot be cut has the reason in its `obstacle`.

    One that can be cut, but whose new width config.json cannot describe, has a `config_obstacle`.
    """
    stated = config_groups(network)
    readers = {
        member.path.removesuffix(".weight")
        for candidates in stated.candidates
        for candidate in candidates
        for member in candidate.members
        if member.part == "reads"
    }
    traced = traced_candidates(network, trace, readers)
    groups = list(stated.uncuttable)
    for candidates in [*traced, *stated.candidates]:
        groups += _proved(network, candidates, run)
    if not any(candidates[0].counts_heads for candidates in traced):
        groups += [Group(s.name, s.steps, (), _HEADS_NOT_FOUND) for s in stated.unstated_heads]
    if not groups:
        raise PrunerError(
            f"nothing can be cut: no inner width of a {type(network.module).__name__} can change "
            "alone. `sparsity` prunes blocks in any model"
        )
    return groups


def agree(actual: Outputs, expected: Outputs, dense: Outputs | None = None) -> bool:
    """Return whether the outputs `actual` equal `expected`, up to rounding.

    `dense` are the outputs before the edit that is being tested. If they are given, a further
    difference of 0.1% of their distance from `expected` is allowed.
    """
    return all(
        ours.shape == wanted.shape
        and norm(ours - wanted) <= 1e-5 * norm(wanted) + 1e-3 * norm(before - wanted)
        for ours, wanted, before in zip(actual, expected, dense or expected, strict=True)
    )


def _proved(network: Network, candidates: Sequence[Candidate], run: Run) -> list[Group]:
    """Return the candidates as groups, with an obstacle if a test cut gives the wrong outputs.

    All are cut at once, each at different random units, and the result is compared with the
    full-size network in which the weights that read those units are zero.
    """
    first, random = candidates[0], np.random.default_rng(0)
    widths = [c.widths[-2] if c.widths else max(1, c.width * 2 // 3) for c in candidates]
    units = [random.permutation(c.width) < n for c, n in zip(candidates, widths, strict=True)]
    for is_interleaved in (False, True) if first.is_fused else (False,):
        groups: list[Group] = [c.group(is_interleaved=is_interleaved) for c in candidates]
        kept = dict(zip(groups, units, strict=True))
        expected, cut = run(silenced_network(network, kept)), cut_network(network, kept)
        with suppress(PrunerError):
            if agree(run(cut), expected, run(network)):
                break
    else:
        return [replace(group, obstacle=_TRIAL_FAILED) for group in groups]

    if first.stated_by is not None:
        spec = network.spec.changed(first.stated_by.changes(Fraction(widths[0], first.width)))
        with suppress(PrunerError):
            if agree(run(Network(spec, cut.stored)), expected, run(network)):
                return groups
    reason = _NO_HEAD_SIZE if first.counts_heads and first.stated_by is None else _NOT_STATED
    return [replace(group, config_obstacle=reason) for group in groups]
