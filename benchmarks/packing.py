"""Sizes of packed checkpoints beside gzip, each checked to unpack byte for byte.

    python -m benchmarks.packing hf://openai-community/gpt2 [--blocks 4x1 4x4] [--sparsity 0.8]

"Stored" is the packed file, less the tensors that were not pruned, over the pruned tensors'
bytes. Headers and indexes count toward it.
"""

import argparse
import filecmp
import tempfile
import zlib
from pathlib import Path

import pruner
from benchmarks.timing import print_table, seconds
from pruner.formats.safetensors.header import read_header


def gzip_size(path: Path) -> int:
    return len(zlib.compress(path.read_bytes(), level=1))


def measure(source: str, recipe: pruner.Recipe, folder: Path) -> list[str]:
    pruned, packed, restored = (folder / f"{name}.safetensors" for name in "abc")
    report = pruner.prune_checkpoint(source, pruned, recipe)
    pack_time = seconds(lambda: pruner.pack(pruned, packed))
    unpack_time = seconds(lambda: pruner.unpack(packed, restored))
    assert filecmp.cmp(pruned, restored, shallow=False)

    targets = {row.name for row in report.tensors if not row.skipped}
    dense = sum(read_header(pruned).arrays[name].nbytes for name in targets)
    others = sum(
        array.nbytes
        for key, array in read_header(packed).arrays.items()
        if "/" in key and key.split("/", 1)[1] not in targets
    )
    share = (packed.stat().st_size - others) / dense
    megabytes = (pruned.stat().st_size, packed.stat().st_size, gzip_size(pruned))
    return [
        f"{share:.2%}",
        f"{1 - report.sparsity + 0.02:.2%}",
        *(f"{size / 1e6:.0f}" for size in megabytes),
        f"{pack_time:.1f}",
        f"{unpack_time:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", nargs="+", help="single-file safetensors models")
    parser.add_argument("--blocks", nargs="+", default=["4x1", "4x4"])
    parser.add_argument("--sparsity", type=float, default=0.8)
    arguments = parser.parse_args()
    rows = []
    for source in arguments.sources:
        for block in arguments.blocks:
            recipe = pruner.Recipe(sparsity=arguments.sparsity, block=block)
            with tempfile.TemporaryDirectory() as folder:
                rows.append([source, block, *measure(source, recipe, Path(folder))])
    sizes = ["Stored", "Target", "Pruned MB", "Packed MB", "gzip -1 MB"]
    print_table(["Model", "Block", *sizes, "Pack s", "Unpack s"], rows)


if __name__ == "__main__":
    main()
