"""Our guesses of roles and layouts, against the true modules of every transformers architecture.

    python -m benchmarks.roles_survey [--cache owners.json] [--mistakes]

Tensors of two axes or more count, once per architecture however many layers repeat them.
"""

import argparse
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from benchmarks.timing import print_table
from pruner.weights.name_roles import guess_tensors
from pruner.weights.tensors import TensorInfo

ROLES = ("kernel", "embedding", "router", "depthwise", "norm", "other")
OUTCOMES = ("right", "wrong layout", "left dense", "wrongly pruned")

_FIRST_AXES = {"Linear": "oi", "Conv": "oi", "Conv1D": "io", "ConvTranspose": "io"}

# Kernels that a class multiplies by in its own `forward`, from reading that code.
_OWN_KERNELS = {
    r"QuantLinear\.weight": "oi",
    r"DbrxExpertGLU\.[wv]1": "oi",
    r"DbrxExpertGLU\.w2": "io",
    r"Llama4TextExperts\.\w+_proj": "sio",
    r"JetMoeParallelExperts\.weight|InklingSharedExperts\.\w+_proj": "soi",
    r"CsmCodebooksHead\.weight": "sio",
    r"XLNetRelativeAttention\.[qkvr]": "ioo",
    r"XLNetRelativeAttention\.o": "oii",
    r"FunnelRelMultiheadAttention\.r_kernel": "ioo",
    r"\w+\.(mm_input_projection_weight|prompts_visual_projection)": "io",
    r"RecurrentGemmaRglru\.\w+_gate_weight": "sio",
    r"ZambaMambaMixer\.\w+_proj_weight": "soi",
}


class Verdict(NamedTuple):
    guess: TensorInfo
    role: str
    layout: str | None
    module: str

    @property
    def outcome(self) -> str:
        if self.guess.role != "kernel":
            return "left dense" if self.role == "kernel" else "right"
        if self.role != "kernel":
            return "wrongly pruned"
        return "right" if self.guess.layout == self.layout else "wrong layout"

    def __str__(self) -> str:
        guess = self.guess
        return (
            f"{guess.name} {list(guess.shape)} in {self.module} is {self.role} {self.layout}, "
            f"not {guess.role} {guess.layout}"
        )


def judge(saved: dict, with_config: bool = True) -> Iterator[Verdict]:
    """Set our guess beside the truth, for each tensor of a model that has two axes or more."""
    arrays = [
        SimpleNamespace(name=name, shape=tuple(shape), dtype=np.dtype(dtype.replace("bfl", "fl")))
        for name, shape, dtype, _ in saved["tensors"]
    ]
    guesses = guess_tensors(arrays, saved["config"] if with_config else None)
    for guess, (*_, owner) in zip(guesses, saved["tensors"], strict=True):
        if len(guess.shape) > 1:
            kind, classes, attribute, rank, transposed, axes = owner
            role, layout = _truth(kind, classes, attribute, rank, transposed)
            saved_layout = layout and "".join(layout[axis] for axis in axes)
            yield Verdict(guess, role, saved_layout, classes[0])


def _truth(
    kind: str, classes: list[str], attribute: str, rank: int, transposed: bool | None
) -> tuple[str, str | None]:
    if kind == "buffer" or re.search(r"bias|original0|weight_g", attribute):
        return "other", None
    if kind == "Embedding" or (classes[0], attribute) == ("QuantEmbedding", "weight"):
        return "embedding", None
    if kind == "Router" or any(
        re.search(r"Router|TopKGating|MoE\w*Gate$", name) for name in classes
    ):
        return "router", None
    if kind == "Depthwise":
        return "depthwise", None
    if kind:
        return "kernel", _FIRST_AXES[kind] + "s" * (rank - 2)
    if "Norm" in classes[0]:
        return "norm", None
    if transposed is not None and rank == 3:
        return "kernel", "sio" if transposed else "soi"
    for pattern, layout in _OWN_KERNELS.items():
        if re.fullmatch(pattern, f"{classes[0]}.{attribute}"):
            return "kernel", layout
    return "other", None


def build_all() -> dict[str, list[dict]]:
    """For each model type that has a model class, what those that can be built would save."""
    os.environ["HF_HUB_OFFLINE"] = "1"  # Some default configs name a backbone on the Hub.
    import transformers

    from benchmarks import roles_owners

    transformers.logging.set_verbosity_error()
    built: dict[str, list[dict]] = {}
    for model_type in sorted(transformers.CONFIG_MAPPING.keys()):
        for name in roles_owners.model_classes(model_type):
            models = built.setdefault(model_type, [])
            try:
                models.append(roles_owners.saved_tensors(roles_owners.build(name)))
            except Exception as error:  # It needs another package, or has no working defaults.
                print(f"not built: {name}: {error!r:.100}")
    return built


def distinct_verdicts(models: list[dict], with_config: bool) -> list[Verdict]:
    """One verdict per kind of tensor, which is a wrong one if any of that kind is wrong."""
    verdicts = [verdict for saved in models for verdict in judge(saved, with_config)]
    verdicts.sort(key=lambda verdict: verdict.outcome != "right")
    return list({(_kind_of(v.guess.name), v.role, v.layout): v for v in verdicts}.values())


def _kind_of(name: str) -> str:
    """A name's last three parts, which a head's prefix does not change, without numbers."""
    return ".".join(re.sub(r"\.\d+(?=\.)", "", name).split(".")[-3:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, help="keep the built models' tensors in this file")
    parser.add_argument("--mistakes", action="store_true", help="list each wrong guess")
    args = parser.parse_args()
    if args.cache and args.cache.exists():
        built = json.loads(args.cache.read_text())
    else:
        built = build_all()
        if args.cache:
            args.cache.write_text(json.dumps(built))

    counts: Counter[tuple[bool, str, str]] = Counter()
    for model_type, models in built.items():
        for with_config in (True, False):
            for verdict in distinct_verdicts(models, with_config):
                counts[with_config, verdict.role, verdict.outcome] += 1
                if args.mistakes and verdict.outcome != "right":
                    print(f"{model_type}{'' if with_config else ' (no config)'}: {verdict}")
    print(f"Built {sum(map(bool, built.values()))} of {len(built)} architectures.")
    for with_config in (True, False):
        print(f"\n{'With' if with_config else 'Without'} config.json:\n")
        rows = {role: [counts[with_config, role, o] for o in OUTCOMES] for role in ROLES}
        print_table(
            ["True role", "Tensors", *map(str.capitalize, OUTCOMES)],
            [[role, sum(row), *row] for role, row in rows.items()],
        )


if __name__ == "__main__":
    main()
