"""ViT-Base at 2:4 by SparseGPT (Frantar and Alistarh, arXiv 2301.00774), as a peer.

It follows the paper's Algorithm 1 with its usual settings, on the images and layers that
`benchmarks.pretrained vit/2:4` uses.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks import stock
from benchmarks.timing import print_table

MODEL = "google/vit-base-patch16-224"
DAMPING, COLUMNS_AT_ONCE = 0.01, 128


def prune_two_of_four(weight, hessian):
    """Prune `[outputs, inputs]` in place, from left to right. Later columns absorb each error."""
    damped = hessian + DAMPING * hessian.diag().mean() * torch.eye(len(hessian))
    factor = torch.linalg.cholesky(
        torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True
    )
    for start in range(0, weight.shape[1], COLUMNS_AT_ONCE):
        stop = start + COLUMNS_AT_ONCE
        part, local = weight[:, start:stop], factor[start:stop, start:stop]
        errors, removed = torch.zeros_like(part), torch.zeros_like(part, dtype=torch.bool)
        for column in range(part.shape[1]):
            if column % 4 == 0:
                scores = (part[:, column : column + 4] / local.diag()[column : column + 4]) ** 2
                removed.scatter_(1, column + scores.topk(2, largest=False).indices, True)
            errors[:, column] = part[:, column] * removed[:, column] / local[column, column]
            part[:, column:] -= errors[:, column, None] * local[column, column:]
        part[removed] = 0
        weight[:, stop:] -= errors @ factor[start:stop, stop:]


def prune_layer(layer, states):
    """Prune one transformer layer on its inputs, and return its pruned outputs."""
    hessians = {module: 0 for module in layer.modules() if isinstance(module, torch.nn.Linear)}

    def add(module, inputs):
        rows = inputs[0].flatten(0, -2)
        hessians[module] = hessians[module] + rows.T @ rows

    hooks = [module.register_forward_pre_hook(add) for module in hessians]
    for x in states:
        layer(x)
    for hook in hooks:
        hook.remove()
    for module, hessian in hessians.items():
        prune_two_of_four(module.weight, hessian)
    return [layer(x) for x in states]


def top_1(model, files):
    labels = [int(file.stem) for file in files]
    return f"{stock.accuracy(model, stock.image_batches(MODEL, files), labels):.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder with calibration/ and test/")
    parser.add_argument("--samples", type=int, default=40)
    parser.add_argument("--beside", type=Path, nargs="*", default=[], help="other pruned folders")
    arguments = parser.parse_args()
    files = sorted(arguments.images.glob("calibration/*.jpg"))
    files = [
        files[at] for at in np.linspace(0, len(files) - 1, arguments.samples).round().astype(int)
    ]
    model, started = stock.load(MODEL), time.perf_counter()
    states = [model.vit.embeddings(b["pixel_values"]) for b in stock.image_batches(MODEL, files, 8)]
    [layers] = [m for m in model.modules() if isinstance(m, torch.nn.ModuleList)]
    for layer in layers:
        states = prune_layer(layer, states)
    print(f"SparseGPT took {time.perf_counter() - started:.0f} s on {len(files)} images.\n")

    test = sorted(arguments.images.glob("test/*.jpg"))
    rows = [("SparseGPT", top_1(model, test))]
    rows += [(folder.name, top_1(stock.load(folder), test)) for folder in arguments.beside]
    print_table(["Model", f"Top-1 on {len(test)} images"], rows)


if __name__ == "__main__":
    main()
