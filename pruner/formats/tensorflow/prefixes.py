"""Recognises the files of a TensorFlow checkpoint, without importing TensorFlow.

A prefix is text and not a path, because it may end in a slash: `folder/` has `folder/.index`.
"""

import glob
import re
from pathlib import Path

from pruner.errors import PrunerError

PART_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")

# A V1 checkpoint is a LevelDB table. So is a V2 index, which is recognised before this is asked.
_TABLE_FOOTER = (0xDB4775248B80FB57).to_bytes(8, "little")


def prefix_of(path: Path) -> str:
    return PART_SUFFIX.sub("", str(path))


def check_not_v1(path: Path) -> None:
    """Refuse a V1 checkpoint that is given as a file, as the prefix of shards, or as a folder."""
    if path.is_dir():
        candidates = list(path.iterdir())
    else:
        prefix = Path(prefix_of(path))
        candidates = [prefix, *prefix.parent.glob(f"{glob.escape(prefix.name)}-?????-of-?????")]
    if any(map(_is_table, candidates)):
        raise PrunerError(
            f"{path} is a TensorFlow checkpoint in the V1 format of 2016, and only V2 can be "
            "pruned. Restore it, and save it again with tf.compat.v1.train.Saver, which writes V2"
        )


def _is_table(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size < len(_TABLE_FOOTER):
        return False
    with path.open("rb") as stream:
        stream.seek(-len(_TABLE_FOOTER), 2)
        return stream.read() == _TABLE_FOOTER
