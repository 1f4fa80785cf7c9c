"""Test accuracy after gradual pruning on Fashion-MNIST, beside TF Model Optimization.

    python -m benchmarks.training_accuracy results.jsonl --run tfmot
    python -m benchmarks.training_accuracy results.jsonl --run pruner
    python -m benchmarks.training_accuracy results.jsonl --plot docs/training-accuracy.svg

Importing TF Model Optimization switches a process to Keras 2, so each tool has its own call.
Finished runs are kept in the results file and not repeated.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks import fashion_mnist
from benchmarks import training_setup as setup
from benchmarks.timing import print_table

SEEDS = (0, 1, 2)
TUNED_RECIPE = Path(__file__).parents[1] / "configs" / "training-97.yaml"
LABELS = {"tfmot": "TF Model Optimization", "pruner": "pruner", "tuned": TUNED_RECIPE.name}


class Setting(NamedTuple):
    tool: str
    block: int
    sparsity: float


DENSE = Setting("pruner", 4, 0)
COMPARED = ((4, 0.9), (16, 0.9), (4, 0.97))
SETTINGS = {
    "tfmot": [Setting("tfmot", *pair) for pair in COMPARED],
    "pruner": [DENSE, *(Setting("pruner", *pair) for pair in COMPARED), Setting("tuned", 4, 0.97)],
}


def with_tfmot(setting, seed, data):
    import tensorflow_model_optimization as tfmot
    import tf_keras

    api = tfmot.sparsity.keras
    schedule = api.PolynomialDecay(0, setting.sparsity, **setup.RAMP)
    model = setup.network(
        tf_keras,
        seed,
        lambda layer: api.prune_low_magnitude(layer, schedule, (setting.block, setting.block)),
    )
    setup.fit(model, data, [api.UpdatePruningStep()])
    return api.strip_pruning(model)


def with_pruner(setting, seed, data):
    import keras

    import pruner

    if setting.tool == "tuned":
        recipe = pruner.Recipe.from_yaml(TUNED_RECIPE)
    else:
        recipe = pruner.Recipe(
            sparsity=setting.sparsity,
            block=(setting.block, setting.block),
            rules=setup.SKIP_HEAD,
            schedule=setup.RAMP,
        )
    model = setup.network(keras, seed, jit_compile=True)
    setup.fit(model, data, [] if setting == DENSE else [pruner.PruningCallback(recipe)])
    return model


def read_results(path):
    """Map each setting to its accuracy by seed."""
    results = {}
    for row in map(json.loads, path.read_text().splitlines() if path.exists() else []):
        setting = Setting(*(row[key] for key in Setting._fields))
        results.setdefault(setting, {})[row["seed"]] = row["accuracy"]
    return results


def run_missing(settings, path, folder):
    train, test = (fashion_mnist.load(folder, split) for split in ("train", "t10k"))
    for setting in settings:
        for seed in SEEDS:
            if seed in read_results(path).get(setting, {}):
                continue
            prune = with_tfmot if setting.tool == "tfmot" else with_pruner
            outcome = setup.outcome(prune(setting, seed, setup.batches(*train, seed)), *test)
            assert abs(outcome["zeros"] - 100 * setting.sparsity) < 0.1, outcome
            with path.open("a") as file:
                print(json.dumps({**setting._asdict(), "seed": seed, **outcome}), file=file)


def plot(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(1, 2, figsize=(8, 3.4), sharey=True, width_ratios=(3, 2))
    for panel, block in zip(panels, (4, 16), strict=True):
        dense = statistics.mean(results[DENSE].values())
        panel.axhline(dense, color="grey", linestyle=":", label="dense")
        for (tool, label), marker in zip(LABELS.items(), "soD", strict=True):
            own = sorted(s for s in results if s[:2] == (tool, block) and s != DENSE)
            percent = [100 * setting.sparsity for setting in own]
            runs = [list(results[setting].values()) for setting in own]
            (line,) = panel.plot(percent, [*map(statistics.mean, runs)], marker=marker, label=label)
            for at, seeds in zip(percent, runs, strict=True):
                panel.plot([at] * len(seeds), seeds, "_", color=line.get_color())
        panel.set(title=f"{block}×{block} blocks", xlabel="Sparsity (%)", xlim=(88, 99))
    panels[0].set_ylabel("Test accuracy (%)")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="lower right", bbox_to_anchor=(0.9, 0.12)
    )
    figure.savefig(path, bbox_inches="tight", metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--run", choices=SETTINGS)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER)
    arguments = parser.parse_args()
    if arguments.run:
        run_missing(SETTINGS[arguments.run], arguments.results, arguments.data)
    results = read_results(arguments.results)
    print_table(
        ["Block", "Sparsity", "Tool", "Mean accuracy", "By seed"],
        [
            [
                f"{setting.block}×{setting.block}" if setting.sparsity else "dense",
                f"{setting.sparsity:.0%}",
                LABELS[setting.tool],
                f"{statistics.mean(by_seed.values()):.2f}",
                ", ".join(f"{by_seed[seed]:.2f}" for seed in sorted(by_seed)),
            ]
            for setting, by_seed in sorted(results.items(), key=lambda item: item[0][::-1])
        ],
    )
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
