"""Prunes GPT-2's safetensors file with torch.ao, and with nothing of pruner's.

python -m benchmarks.torch_ao INPUT OUTPUT
"""

import sys

import torch
from safetensors.torch import load_file, save_file
from torch.ao.pruning import WeightNormSparsifier

SPARSITY, BLOCK = 0.8, (4, 4)


def prune(source, output):
    tensors = load_file(source)
    for name, weight in tensors.items():
        if name.startswith("h.") and weight.ndim == 2:
            model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
            model[0].weight = torch.nn.Parameter(weight, requires_grad=False)
            sparsifier = WeightNormSparsifier(SPARSITY, BLOCK, BLOCK[0] * BLOCK[1], norm=1)
            sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}])
            sparsifier.step()
            sparsifier.squash_mask()
            tensors[name] = model[0].weight.data
    save_file(tensors, output)


if __name__ == "__main__":
    prune(*sys.argv[1:])
