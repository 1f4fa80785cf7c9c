"""Counts the multiplications that each kernel makes, as an estimate of the time that it takes."""

from collections.abc import Collection
from contextlib import closing

from pruner.data.disk_list import DiskList
from pruner.models.protocol import Model


def multiplications_per_weight(
    model: Model, kernels: Collection[str], batches: DiskList
) -> dict[str, int]:
    """Return, by kernel name, how many multiplications each of its weights makes in one batch.

    That is the number of input vectors that the kernel is applied to: one for each sample, token or
    position of a convolution's window, without padding tokens. Multiply it by the kernel's size to
    get the kernel's total. Only the middle one of `batches` is run.

    A kernel that is not applied as a plain matrix product is left out.
    """
    counts: dict[str, int] = {}
    with closing(DiskList()) as typical:
        typical.append(batches[len(batches) // 2])
        with closing(model.sequential_pass(kernels, typical)) as layer_pass:
            for ops in layer_pass.order:
                form = ops[0].form
                rows = sum(
                    form.rows(x[piece]).shape[1]
                    for dense, _ in layer_pass.observe(ops)
                    for x in dense.inputs
                    for piece in form.pieces(x)
                )
                counts |= {op.kernel: rows for op in ops}
    return counts
