"""Converts labels as people write them, a number or the name of a class, to numbers."""

import ast
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pruner.errors import PrunerError
from pruner.recipes.validation import shorten

_NUMBER = re.compile(r"[+-]?(\d{1,30}([.,]\d*)?|\.\d+)(e[+-]?\d+)?")
_THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_TRUTH_VALUES = {"false": 0, "true": 1}


class LabelReader:
    """Reads the labels of one data set. `check` them all, and then convert them with `numbers`.

    If classes have names such as "1" to "5", a numeral can be a name or an index. All the numerals
    of the data set are read in one way, which must fit every one of them. If both ways fit, text
    is read as names and numbers as indices.
    """

    def __init__(
        self, class_names: Sequence[str], source: str, must_fit: bool, is_multi_label: bool
    ) -> None:
        """With fewer than two `class_names`, any number is a valid label.

        If `must_fit`, a bad label is an error that names `source`. Otherwise it makes the whole
        data set unlabelled. With `is_multi_label`, a label becomes a 0 or 1 for each class.
        """
        self._is_multi_label = is_multi_label and len(class_names) > 1
        self._class_names, self._source, self._must_fit = class_names, source, must_fit
        whole, synonyms = defaultdict(set), defaultdict(set)
        for index, name in enumerate(class_names):
            whole[_spelling(name)].add(index)
            for synonym in name.split(","):  # As in ImageNet's "tabby, tabby cat".
                synonyms[_spelling(synonym)].add(index)
        self._indices_by_name = {**synonyms, **whole} if len(class_names) > 1 else {}
        self._numeral_readings: list[str] = []
        """Which of "name" and "index" fit every numeral so far, the preferred one first."""
        self._first_unlabelled: str | None = None
        self._has_labels = self._has_bad_label = False
        self._lists_hold_classes = self._lists_repeat_values = False
        self._are_floats = len(class_names) == 1  # A model with one output gives scores.

    def names_a_class(self, text: str) -> bool:
        """Return whether `text` is the name of a class, or could be an index."""
        return _spelling(text) in self._indices_by_name or text.isdecimal()

    def has_another_order(self, names: Sequence[str]) -> bool:
        """Return whether one of these class names is the model's, but at another index."""
        found = (self._indices_by_name.get(_spelling(name)) for name in names)
        return any(indices and index not in indices for index, indices in enumerate(found))

    def check(self, position: str, label: Any) -> None:
        """Take note of one sample's label, or of None. `position` is for messages."""
        if self._has_bad_label:
            return
        if label is None:
            self._first_unlabelled = self._first_unlabelled or position
        else:
            self._has_labels = True
        try:
            if self._has_labels and self._first_unlabelled:
                position = self._first_unlabelled
                raise PrunerError("has no label, although others have")
            for each in () if label is None else self._classes_in(label):
                self._check_value(_parsed(each), each)
        except PrunerError as error:
            if self._must_fit:
                raise PrunerError(f"{self._source}, {position}, {error}") from None
            self._has_bad_label = True

    def numbers(self, labels: Iterable[Any]) -> NDArray[Any] | None:
        """Convert checked labels to class indices or targets. None if the data is unlabelled."""
        if self._has_bad_label or not self._has_labels:
            return None
        del self._numeral_readings[1:]  # Later batches of a stream must be read in the same way.
        if self._is_multi_label:
            chosen = ([self._number(_parsed(x)) for x in self._classes_in(y)] for y in labels)
            return np.array([np.isin(range(len(self._class_names)), row) for row in chosen], int)
        dtype = np.float64 if self._are_floats else np.int64
        return np.array([self._number(_parsed(label)) for label in labels], dtype)

    def read_all(self, labels: Iterable[tuple[str, Any]]) -> NDArray[Any] | None:
        """Check and convert pairs of a position and a label."""
        given = list(labels)
        for position, label in given:
            self.check(position, label)
        return self.numbers(label for _, label in given)

    def _classes_in(self, label: Any) -> list[Any]:
        """Return the classes that a label names. Only a multi-label model's may be a list.

        Lists hold a 0 or 1 for each class, unless one of them can only be a list of classes.
        """
        if self._is_multi_label and isinstance(label, str) and label.startswith("["):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                label = ast.literal_eval(label)  # A CSV cell holds a list as JSON or pandas has it.
        if not (self._is_multi_label and isinstance(label, list)):
            return [label]
        count = len(self._class_names)
        self._lists_hold_classes |= len(label) != count or any(x not in (0, 1) for x in label)
        self._lists_repeat_values |= len(set(map(repr, label))) < len(label)
        if self._lists_hold_classes and self._lists_repeat_values:
            raise PrunerError(
                f"has the label {shorten(label)}; give every sample a list of different classes, "
                f"or every sample a 0 or 1 for each of the {count} classes"
            )
        return label if self._lists_hold_classes else np.flatnonzero(label).tolist()

    def _check_value(self, value: str | float | None, label: Any) -> None:
        count = len(self._class_names)
        indices = self._indices_by_name.get(value, ())
        if len(indices) > 1 and isinstance(value, str):
            raise PrunerError(f"has the ambiguous label {shorten(label)}; give an index")
        if isinstance(value, str) and indices:
            return
        if isinstance(value, str):
            value = _TRUTH_VALUES.get(value)
        if value is not None and count < 2:
            self._are_floats |= isinstance(value, float)
            return
        fits = {"name": len(indices) == 1, "index": isinstance(value, int) and 0 <= value < count}
        if not any(fits.values()):
            choices = f"an index below {count} or one of {shorten(list(self._class_names))}"
            raise PrunerError(
                f"has the label {shorten(label)}; give {choices if count > 1 else 'a number'}"
            )
        preferred = ["name", "index"] if isinstance(label, str) else ["index", "name"]
        readings = [way for way in self._numeral_readings or preferred if fits[way]]
        if not readings:
            raise PrunerError(
                f"has the label {shorten(label)}, which is no class {self._numeral_readings[0]}, "
                f"unlike the labels before it; give only indices below {count}, or only the names "
                f"{shorten(list(self._class_names))}"
            )
        self._numeral_readings = readings

    def _number(self, value: Any) -> Any:
        if isinstance(value, str) and value not in self._indices_by_name:
            return _TRUTH_VALUES[value]
        if isinstance(value, str) or self._numeral_readings == ["name"]:
            return min(self._indices_by_name[value])
        return value


def _parsed(label: Any) -> str | float | None:
    """Return a label as an int if it is whole, as a float, or as a name. None if it is neither."""
    if isinstance(label, str):
        return _spelling(label)
    if isinstance(label, int | float) and abs(label) < 2**63:  # NaN fails this test too.
        return int(label) if label == int(label) else label
    return None


def _spelling(text: str) -> str | float | None:
    """Return the number that `text` spells, or else the text in one letter case."""
    text = text.strip().casefold()
    if _NUMBER.fullmatch(text) and not _THOUSANDS_OR_DECIMALS.fullmatch(text):
        return _parsed(float(text.replace(",", ".")))
    return unicodedata.normalize("NFC", text).replace("_", " ")
