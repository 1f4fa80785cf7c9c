"""The 8×8 handwritten digits that ship with scikit-learn (Alpaydin and Kaynak, UCI)."""

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def load() -> list[NDArray[np.generic]]:
    """Return training images, test images, training labels and test labels."""
    images, labels = load_digits(return_X_y=True)
    images = images.astype(np.float32) / 16
    return train_test_split(images, labels, test_size=0.25, stratify=labels, random_state=0)
