"""Labels as people write them: a number, or one of the names in the model's config."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from pruner.data.request import ReadRequest
from pruner.errors import PrunerError
from pruner.recipes.validation import shorten


class Classes:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        whole, synonyms = defaultdict(set), defaultdict(set)
        for index, name in enumerate(names):
            whole[_plain(name)].add(index)
            for synonym in name.split(","):  # As in ImageNet's "tabby, tabby cat".
                synonyms[_plain(synonym)].add(index)
        self._indices = {**synonyms, **whole}

    def knows(self, name: str) -> bool:
        return _plain(name) in self._indices or name.isdecimal()

    def number(self, label: Any) -> float:
        """The index of a class, or the target of a regression. Raises what is wrong with it."""
        if label is None:
            raise PrunerError("has no label, although others have")
        if isinstance(label, str):
            if len(indices := self._indices.get(_plain(label), ())) > 1:
                raise PrunerError(f"has the ambiguous label {shorten(label)}; give an index")
            if indices:
                return min(indices)
            label = int(label) if label.strip().isdecimal() and len(label) < 20 else label
        count = len(self._names)
        is_number = isinstance(label, int | float) and abs(label) < 2**63
        if is_number and (count < 2 or label in range(count)):
            return cast(float, label)
        choices = f"an index below {count} or one of {shorten(list(self._names))}"
        raise PrunerError(
            f"has the label {shorten(label)}; give {choices if count > 1 else 'a number'}"
        )


def read_labels(labels: Iterable[tuple[str, Any]], request: ReadRequest) -> NDArray[Any] | None:
    """Turn pairs of a position and a label into numbers, or into None if there are no labels."""
    given = list(labels)
    if all(label is None for _, label in given):
        return None
    classes = Classes(request.model.input_spec.label_names)
    numbers = []
    for position, label in given:
        try:
            numbers.append(classes.number(label))
        except PrunerError as error:
            if request.needs_valid_labels:
                raise PrunerError(f"{request.source}, {position}, {error}") from None
            return None
    return np.array(numbers)


def _plain(name: str) -> str:
    return name.strip().casefold().replace("_", " ")
