"""Adds a method and a kind of model as docs/architecture.md says: a file, and a row in a table."""

import copy

import numpy as np
import pytest
import tensorflow as tf

from pruner import PrunerError, Recipe, prune_checkpoint
from pruner.data.runnable import InputSpec
from pruner.masks.targets import select_by_importance
from pruner.methods.edits import BlockMask, Edits
from pruner.methods.outcome import KernelResult, Outcome
from pruner.models import KINDS, Kind
from pruner.models.linear import Projection
from pruner.models.protocol import LayerInputs, LinearOp
from pruner.recipes.methods import METHODS, Method

RANDOM = np.random.default_rng(0)
KERNEL = RANDOM.normal(size=(16, 8)).astype("float32")
X = (RANDOM.normal(size=(256, 4)) @ RANDOM.normal(size=(4, 16))).astype("float32")


def keep_the_smallest(context):
    masks = {}
    for name, target in context.plan.targets.items():
        kept, _ = select_by_importance(target, 1 / context.tensor(name), target.options.sparsity)
        masks[name] = BlockMask(kept, target.grid)
    return Outcome(context, Edits(masks), dict.fromkeys(masks, KernelResult("smallest")))


class Product:
    """The model `x @ kernel`. It has one linear op, so it serves as its own sequential pass."""

    input_spec = InputSpec("x")
    order = ((LinearOp("kernel", None, Projection(1, 16, "...i->...i", "io", True)),),)

    task = "other"
    parameters = KERNEL.size

    def __init__(self, path, checkpoint):
        self.kernel, self.obstacles = checkpoint.read("kernel"), {}

    def run(self, inputs):
        return [inputs @ self.kernel]

    def with_values(self, values):
        other = copy.copy(self)
        other.kernel = values["kernel"]
        return other

    def sequential_pass(self, kernels, batches):
        self.batches = batches
        return self

    def observe(self, stage):
        return ((LayerInputs([tf.constant(x)]),) * 2 for x in self.batches)

    def output_gradients(self, directions):
        return iter(())

    def substitute(self, name, values):
        pass

    def close(self):
        pass


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("product.npz", kernel=KERNEL)
    np.savez("samples.npz", X)


def test_a_new_method(monkeypatch):
    monkeypatch.setitem(METHODS, "smallest", Method(f"{__name__}:keep_the_smallest", "weights"))

    report = prune_checkpoint("product.npz", "out.npz", Recipe(sparsity=0.5, method="smallest"))

    small = np.abs(KERNEL) < np.median(np.abs(KERNEL))
    np.testing.assert_array_equal(np.load("out.npz")["kernel"], KERNEL * small)
    assert report["kernel"].method == "smallest"


def test_a_missing_need_is_refused_from_the_declaration(monkeypatch):
    monkeypatch.setitem(METHODS, "needy", Method("never:imported", "samples"))
    with pytest.raises(PrunerError, match="runs the model"):
        prune_checkpoint("product.npz", "out.npz", Recipe(sparsity=0.5, method="needy"))


def test_a_new_kind_of_model(monkeypatch):
    kind = Kind("a product", lambda path: path.name == "product.npz", f"{__name__}:Product")
    monkeypatch.setattr("pruner.models.KINDS", [*KINDS, kind])
    recipe = Recipe(sparsity=0.5, calibration={"data": "samples.npz"})

    report = prune_checkpoint("product.npz", "out.npz", recipe)

    pruned = np.load("out.npz")["kernel"]
    assert (report["kernel"].method, np.mean(pruned == 0)) == ("reconstruct", 0.5)
    assert 0 < report.comparison.drop < 0.05
    assert np.linalg.norm(X @ (pruned - KERNEL)) < 0.05 * np.linalg.norm(X @ KERNEL)
