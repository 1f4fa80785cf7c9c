"""Top-1 and speed of timm's ResNets as Keras models, shrunk by an amount or to a goal.

The folder has `calibration/` and `test/`, with 224×224 photographs named by their class index.
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.resnet import load_images, load_resnet
from benchmarks.timing import median_seconds, print_table
from pruner import Recipe, shrink_model
from pruner.reporting.terminal import rules_as_yaml


def recipes(depth, speedup):
    inside = ["layer*_conv1/kernel", *["layer*_conv2/kernel"] * (depth > 34)]
    quarter = {"rules": [{"match": inside, "shrink": 0.25}]}
    goal = {"shrink": "auto", "goal": {"speedup": speedup}}
    return {
        "magnitude": {**quarter, "method": "magnitude"},
        "calibrated": quarter,
        "goal": goal,
        "layers": {**goal, "drop_layers": "auto"},
        "recovered": {**goal, "recover": {"epochs": 4, "minutes": 15}},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("cases", nargs="*", default=list(recipes(18, 1.25)))
    parser.add_argument("--depth", type=int, default=18)
    parser.add_argument("--speedup", type=float, default=1.25, help="the goal of a search")
    parser.add_argument("--samples", type=int, default=500, help="calibration images")
    arguments = parser.parse_args()
    samples, _ = load_images(arguments.images / "calibration")
    samples = samples[np.linspace(0, len(samples) - 1, arguments.samples).astype(int)]
    images, labels = load_images(arguments.images / "test")
    model = load_resnet(arguments.depth)

    def top_1(own):
        return f"{np.mean(own.predict(images, 25, verbose=0).argmax(axis=1) == labels):.1%}"

    def speed(small, batch):
        calls = {
            own: partial(tf.function(own), tf.constant(images[:batch])) for own in (model, small)
        }
        seconds = median_seconds(calls, rounds=15 if batch == 1 else 5)
        return f"{seconds[model] / seconds[small]:.2f}"

    def rows():
        yield "dense", top_1(model), f"{model.count_params():,}", "", "", ""
        for case in arguments.cases:
            recipe = Recipe(**recipes(arguments.depth, arguments.speedup)[case])
            started = time.perf_counter()
            data = () if case == "magnitude" else (samples,)
            small, report = shrink_model(model, recipe, *data)
            taken = f"{time.perf_counter() - started:.0f}"
            yield (
                case,
                top_1(small),
                f"{small.count_params():,}",
                speed(small, 1),
                speed(small, 32),
                taken,
            )
            print(
                *report.remarks,
                *report.candidates,
                rules_as_yaml(report),
                sep="\n",
                file=sys.stderr,
            )

    header = ["Run", "Top-1", "Weights", "Times as fast, batch 1", "Batch 32", "Seconds"]
    print_table(header, rows())


if __name__ == "__main__":
    main()
