"""Weights that a layer divides by their norms, judged by running that layer in PyTorch."""

import warnings

import pytest

from pruner import PruningWarning, Recipe, compute_mask, prune_checkpoint

torch = pytest.importorskip("torch")

from safetensors.torch import load_file, save_file  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.utils.parametrizations import weight_norm  # noqa: E402


def old_weight_norm(layer):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return nn.utils.weight_norm(layer)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def pruned(tmp_path):
    def prune(model, **recipe):
        save_file(model.state_dict(), tmp_path / "in.safetensors")
        output = tmp_path / "out.safetensors"
        report = prune_checkpoint(tmp_path / "in.safetensors", output, Recipe(**recipe), force=True)
        model.load_state_dict(load_file(output))
        return report

    return prune


def is_finite(model, dtype=torch.float32):
    return bool(model.eval()(torch.randn(2, 64, 64, dtype=dtype)).isfinite().all())


@pytest.mark.parametrize(
    "layer",
    [
        lambda: weight_norm(nn.Conv1d(64, 64, 1)),
        lambda: old_weight_norm(nn.Conv1d(64, 64, 1)),
        lambda: weight_norm(nn.Linear(64, 64), dim=1),
        lambda: weight_norm(nn.Conv1d(64, 16, 33, groups=16), dim=2),
        lambda: nn.ModuleDict({"deconv": weight_norm(nn.ConvTranspose1d(64, 64, 1))}),
    ],
    ids=["filters", "weight_v", "inputs", "positions", "transposed"],
)
def test_no_slice_is_emptied_and_the_sparsity_is_still_met(layer, pruned):
    model = layer()
    sparsity = 0.75 if getattr(model, "groups", 1) > 1 else 0.9
    report = pruned(model, sparsity=sparsity, block=(4, 4))
    assert is_finite(getattr(model, "deconv", model))
    assert report.sparsity == pytest.approx(sparsity, abs=0.002)


@pytest.mark.parametrize(
    "recipe",
    [{"threshold": 0.1}, {"sparsity": 0.5, "allocation": "global"}, {"pattern": "1:16"}],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_kind_of_amount_spares_a_faint_weight(recipe, dtype, pruned):
    faint, spectral = (
        weight_norm(nn.Linear(64, 64), dim=1),
        nn.utils.spectral_norm(nn.Linear(64, 64)),
    )
    model = nn.Sequential(faint, spectral, nn.Linear(64, 256)).to(dtype)
    faint.parametrizations.weight.original1.data /= 100
    spectral.weight_orig.data /= 100
    model[2].weight.data *= 2
    report = pruned(model, block=(4, 4), **recipe)
    assert is_finite(model, dtype)
    if "sparsity" in recipe:
        assert report.sparsity == pytest.approx(0.5, abs=0.001)


def test_a_filter_that_was_sparse_keeps_a_block_in_which_it_has_weights(pruned):
    model = weight_norm(nn.Linear(64, 64))
    pruned(model, sparsity=0.95)
    pruned(model, sparsity=0.9, block=(4, 4))
    assert is_finite(model)


def test_an_amount_that_cannot_be_met_is_reported(pruned):
    model = weight_norm(nn.Linear(64, 64))
    with pytest.warns(PruningWarning, match="original1 loses at most 75%"):
        report = pruned(model, sparsity=0.9, block=(16, 16))
    assert is_finite(model)
    assert report.sparsity == 0.75


def test_a_mask_that_empties_nothing_is_the_usual_one(pruned):
    model = weight_norm(nn.Linear(64, 64))
    direction = model.parametrizations.weight.original1
    usual = compute_mask(direction.detach().numpy(), sparsity=0.5, block=(4, 4), layout="oi")
    pruned(model, sparsity=0.5, block=(4, 4))
    assert (direction != 0).tolist() == usual.numpy().tolist()
