"""Named arrays, which are what an exported file takes and gives."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]
"""One batch of inputs or outputs, under their names in the file, with the batch axis first."""
