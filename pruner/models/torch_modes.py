"""Shields a run from the modes that its caller has put torch in. It imports no framework."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def default_torch_modes() -> Iterator[None]:
    """Leave autocast, which would round the outputs, and inference mode, which has no gradients."""
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.enter_context(torch.inference_mode(False))
            for device in "cpu", "cuda":
                stack.enter_context(torch.autocast(device, enabled=False))
        yield
