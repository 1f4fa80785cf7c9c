"""DistilBERT SST-2 with a quarter of each MLP, by each importance of Torch-Pruning.

It has the same 1,024 unlabelled sentences, so gradients are taken against the model's own labels.
"""

import argparse
import copy
from pathlib import Path

import numpy as np
import torch
import torch_pruning as tp

from benchmarks import stock
from benchmarks.timing import print_table

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data / "sst-2"
    lines = (folder / "train.txt").read_text().splitlines()
    texts = sorted((lines[at] for at in np.linspace(0, len(lines) - 1, 1024).astype(int)), key=len)
    batches = list(stock.text_batches(MODEL, texts, 16))
    dense = stock.load(MODEL).requires_grad_(True)

    # One pass serves all of them: Taylor's sums the gradients, and the Hessian's their squares.
    layers = [m for n, m in dense.named_modules() if n.endswith(("ffn.lin1", "ffn.lin2"))]
    sums = {p: [0, 0] for layer in layers for p in layer.parameters()}
    for batch in batches:
        logits = dense(**batch).logits
        loss = torch.nn.functional.cross_entropy(logits, logits.argmax(-1), reduction="sum")
        for own, gradient in zip(sums.values(), torch.autograd.grad(loss, list(sums)), strict=True):
            own[:] = own[0] + gradient, own[1] + gradient**2

    def row(name, importance, which):
        model = copy.deepcopy(dense)
        for original, own in zip(dense.parameters(), model.parameters(), strict=True):
            own.grad = sums[original][which].clone() if original in sums else None
        linear = [(n, m) for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
        tp.pruner.BasePruner(
            model,
            dict(batches[0]),
            importance,
            pruning_ratio=0.75,
            root_module_types=[torch.nn.Linear],
            ignored_layers=[module for n, module in linear if not n.endswith("ffn.lin1")],
            output_transform=lambda outputs: outputs.logits,
        ).step()
        model.requires_grad_(False)
        figures = []
        for split in ("dev", "test"):
            sentences, labels = stock.read_labelled(folder / f"{split}.jsonl")
            guesses = [model(**b).logits.argmax(-1) for b in stock.text_batches(MODEL, sentences)]
            figures.append(f"{np.mean(torch.cat(guesses).numpy() == labels):.1%}")
        return name, model.distilbert.transformer.layer[0].ffn.lin1.out_features, *figures

    importances = [
        ("magnitude", tp.importance.GroupMagnitudeImportance(), 0),
        ("Taylor", tp.importance.GroupTaylorImportance(), 0),
        ("Taylor, multivariable", tp.importance.GroupTaylorImportance(multivariable=True), 0),
        ("Hessian", tp.importance.GroupHessianImportance(), 1),
    ]
    print_table(["Importance", "Width", "dev", "test"], (row(*own) for own in importances))


if __name__ == "__main__":
    main()
