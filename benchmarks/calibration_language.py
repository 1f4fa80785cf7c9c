"""Perplexity of distilgpt2 with half of its kernels' weights removed, and the time that takes.

Needs keras-hub. The argument is an .npz file of GPT-2 token windows, `calibration` and `test`.
"""

import argparse
from functools import partial
from pathlib import Path

import keras_hub
import numpy as np
import tensorflow as tf

from benchmarks.timing import median_seconds, print_table, seconds
from pruner import Recipe, prune_model


def as_inputs(windows):
    return {"token_ids": windows, "padding_mask": np.ones_like(windows)}


def perplexity(model, windows):
    losses = []
    for window in windows[:, None]:
        logits = model.token_embedding(model(as_inputs(window))[:, :-1], reverse=True)
        losses.append(tf.nn.sparse_softmax_cross_entropy_with_logits(window[:, 1:], logits))
    return float(np.exp(np.mean(losses)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", type=Path)
    parser.add_argument("--blocks", nargs="+", default=["1x1", "4x1", "4x4"])
    parser.add_argument("--methods", nargs="+", default=["magnitude", "wanda", "reconstruct"])
    parser.add_argument("--recipe", type=Path, default=Path(__file__).with_suffix(".yaml"))
    parser.add_argument(
        "--hold-out", action="store_true", help="score a quarter of the calibration windows instead"
    )
    arguments = parser.parse_args()
    tokens, recipe = dict(np.load(arguments.tokens)), Recipe.from_yaml(arguments.recipe)
    if arguments.hold_out:
        windows, held = tokens["calibration"], np.s_[1::4]
        tokens = {"calibration": np.delete(windows, held, axis=0), "test": windows[held]}
    samples = as_inputs(tokens["calibration"])
    model = keras_hub.models.GPT2Backbone.from_preset("hf://distilbert/distilgpt2")
    dense = model.get_weights()

    forward = tf.function(model).get_concrete_function(tf.nest.map_structure(tf.constant, samples))
    one_pass = median_seconds({"pass": partial(forward, samples)}, rounds=3)["pass"]

    def rows():
        yield "dense", "", "", f"{perplexity(model, tokens['test']):.1f}", f"{one_pass:.1f}", 1
        for block in arguments.blocks:
            for method in arguments.methods:
                model.set_weights(dense)
                own = Recipe(**recipe.model_dump() | {"block": block, "method": method})
                data = None if method == "magnitude" else samples
                taken = seconds(partial(prune_model, model, own, data))
                kernels = [w.numpy() for w in model.weights if w.name == "kernel"]
                zeros = sum(np.sum(k == 0) for k in kernels) / sum(k.size for k in kernels)
                score = f"{perplexity(model, tokens['test']):.1f}"
                yield (
                    method,
                    block,
                    f"{zeros:.1%}",
                    score,
                    f"{taken:.0f}",
                    f"{taken / one_pass:.0f}",
                )

    print_table(["Method", "Block", "Zeros", "Perplexity", "Seconds", "Forward passes"], rows())


if __name__ == "__main__":
    main()
