"""What pruning adds to `fit`, in time and in memory.

    python -m benchmarks.training_cost

The dense and the pruned fit take short turns, so that load on the machine hits both alike.
A run that prunes at step 0 makes one update, which shows what masking in each step costs alone.
"""

import argparse
import threading
import time
from pathlib import Path

import keras
import psutil

import pruner
from benchmarks import fashion_mnist
from benchmarks import training_setup as setup
from benchmarks.timing import print_table

STEPS_PER_TURN = 67


class TakeTurns(keras.callbacks.Callback):
    """Lets one of two fits run at a time, and adds up the time of its own."""

    def __init__(self):
        super().__init__()
        self.turn = threading.Semaphore(0)
        self.seconds, self.finished = 0.0, False

    def fit(self, model, data, callbacks, epochs):
        self._take()
        try:
            setup.fit(model, data, [*callbacks, self], epochs)
        finally:
            self.finished = True
            self._give()

    def on_train_batch_end(self, batch, logs=None):
        if batch % STEPS_PER_TURN == 0 and not self.other.finished:
            self._give()
            self._take()

    def _take(self):
        self.turn.acquire()
        self._since = time.perf_counter()

    def _give(self):
        self.seconds += time.perf_counter() - self._since
        self.other.turn.release()


def recipe(schedule):
    return pruner.Recipe(sparsity=0.9, block=(4, 4), rules=setup.SKIP_HEAD, schedule=schedule)


def deep_network(keras, seed, jit_compile):
    """100 small layers, where the cost of each op outweighs the cost of its arithmetic."""
    keras.utils.set_random_seed(seed)
    images = keras.Input(setup.WIDTHS[:1])
    features = keras.layers.Dense(32)(images)
    for _ in range(98):
        features += keras.layers.Dense(32, "tanh")(features)
    model = keras.Model(images, keras.layers.Dense(10, name="head")(features))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, jit_compile=jit_compile)
    return model


def time_of_fits(network, train, seed, jit_compile, schedule, epochs):
    """The seconds of a whole dense and a whole pruned fit, with tracing and compiling."""
    dense, pruned = TakeTurns(), TakeTurns()
    dense.other, pruned.other = pruned, dense
    threads = []
    for clock, callbacks in (dense, []), (pruned, [pruner.PruningCallback(recipe(schedule))]):
        model = network(keras, seed, jit_compile=jit_compile)
        arguments = (model, setup.batches(*train, seed), callbacks, epochs)
        threads.append(threading.Thread(target=clock.fit, args=arguments))
        threads[-1].start()
    dense.turn.release()
    for thread in threads:
        thread.join()
    return dense, pruned


def memory_by_update(train):
    """Resident MiB after each of 60 mask updates."""
    resident = []
    probe = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: resident.append(psutil.Process().memory_info().rss)
    )
    callbacks = [pruner.PruningCallback(recipe({"end_step": 60, "frequency": 1})), probe]
    data = setup.batches(*train, 0).take(60)
    setup.network(keras, 0).fit(data, shuffle=False, callbacks=callbacks, verbose=0)
    return [size / 2**20 for size in resident]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jit", action="store_true", help="compile both models with XLA")
    parser.add_argument("--epochs", type=int, default=setup.EPOCHS, help="fewer, for a quick look")
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER)
    arguments = parser.parse_args()
    train = fashion_mnist.load(arguments.data, "train")
    # The first fit of a process pays for imports and start-up, whichever it is.
    warm_up = setup.network(keras, 0, jit_compile=arguments.jit)
    warm_up.fit(setup.batches(*train, 0).take(2), shuffle=False, verbose=0)

    rows = []
    models = [
        ("784-512-256-10", setup.network, arguments.epochs),
        ("100 small layers", deep_network, max(1, arguments.epochs // 5)),
    ]
    for model, network, epochs in models:
        ramp = {key: setup.RAMP[key] * epochs // setup.EPOCHS for key in ("begin_step", "end_step")}
        # The ramp comes first, so that it pays for whatever a process compiles only once.
        for name, schedule in {"Ramp": setup.RAMP | ramp, "One update": {"end_step": 0}}.items():
            clocks = time_of_fits(network, train, 0, arguments.jit, schedule, epochs)
            dense, pruned = (clock.seconds for clock in clocks)
            rows.append(
                [model, name, f"{dense:.1f}", f"{pruned:.1f}", f"{pruned / dense - 1:+.1%}"]
            )
    print_table(["Model", "Schedule", "Dense fit, s", "Pruned fit, s", "Overhead"], rows)
    resident = memory_by_update(train)
    updates = range(10, 61, 10)
    print_table(
        ["Update", *map(str, updates)], [["MiB", *(round(resident[n - 1]) for n in updates)]]
    )


if __name__ == "__main__":
    main()
