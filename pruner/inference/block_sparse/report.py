"""What `to_block_sparse` did with each layer that has a kernel."""

from collections import defaultdict
from dataclasses import dataclass


@dataclass(frozen=True)
class ConversionReport:
    """Layers are named by their path, such as `encoder/attention/query`."""

    converted: list[str]
    passed_over: dict[str, str]
    """The reason for each layer that stayed as it was."""
    times_faster: dict[str, float]
    """For each layer that was timed, its dense time over its block-sparse time."""

    def __str__(self) -> str:
        total = len(self.converted) + len(self.passed_over)
        count = f"{len(self.converted)} of {total} layers were converted"
        lines = [count if self.converted else "no layer was converted"]
        by_reason = defaultdict(list)
        for name, reason in self.passed_over.items():
            by_reason[reason].append(name)
        lines += [f"  {', '.join(names)}: {reason}" for reason, names in by_reason.items()]
        return "\n".join(lines)
