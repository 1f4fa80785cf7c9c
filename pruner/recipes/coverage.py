"""Warns when a recipe reaches less of a model than its author would expect."""

from collections import Counter
from collections.abc import Iterator, Sequence

from pruner.weights.tensors import FLOAT_TYPES, TensorInfo

_UNCOUNTED_ROLES = ("embedding", "buffer", "optimizer")


def coverage_warnings(
    weights: Sequence[TensorInfo], passed_over: Sequence[TensorInfo]
) -> tuple[str, ...]:
    """Explain the `passed_over` weights, which stay dense although no rule says so."""
    quantised = [info for info in passed_over if is_quantised(info)]
    others = [info for info in passed_over if _counts(info) and not is_quantised(info)]
    total = sum(info.size for info in weights if _counts(info))
    return (*_warn_of_quantised(quantised), *_warn_of_majority(others, total))


def is_quantised(info: TensorInfo) -> bool:
    if info.role == "kernel":
        return info.dtype not in FLOAT_TYPES
    return info.role == "quantised" and len(info.shape) > 1


def _counts(info: TensorInfo) -> bool:
    return info.is_matrix and info.role not in _UNCOUNTED_ROLES


def _warn_of_quantised(tensors: Sequence[TensorInfo]) -> Iterator[str]:
    if tensors:
        largest = max(tensors, key=lambda info: info.size)
        form = largest.dtype if largest.role == "kernel" else "quantised"
        rest = f", like {len(tensors) - 1:,} more" if len(tensors) > 1 else ""
        yield f"{largest.name} is {form} and stays dense{rest}; prune before quantising"


def _warn_of_majority(tensors: Sequence[TensorInfo], total: int) -> Iterator[str]:
    sizes: Counter[str] = Counter()
    for info in tensors:
        sizes[info.role] += info.size
    if sizes.total() > total / 2:
        role = max(sizes, key=sizes.__getitem__)
        largest = max((info for info in tensors if info.role == role), key=lambda info: info.size)
        yield (
            f"{sizes.total() / total:.0%} of the weights outside embeddings stay dense, because "
            f"only kernels are pruned, and {largest.name} has the role {role!r}; a rule with "
            "`role: kernel` and a `layout` prunes such tensors, and one with `skip: true` ends "
            "this warning"
        )
