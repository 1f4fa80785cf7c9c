"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, MIT licence) from its IDX files."""

import gzip
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # apt install dataset-fashion-mnist


def load(folder: Path, split: str) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    """Return flat images in [0, 1] and their labels. `split` is "train" or "t10k"."""

    def read(kind: str, header_bytes: int) -> NDArray[np.uint8]:
        data = gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header_bytes)

    images = read("images-idx3", 16).reshape(-1, 784)
    return images.astype(np.float32) / 255, read("labels-idx1", 8)
