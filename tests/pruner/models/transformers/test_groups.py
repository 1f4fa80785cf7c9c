from functools import cache

import numpy as np
import onnxruntime
import pytest
import torch
from transformers import CLIPConfig, CLIPModel

from pruner.errors import PrunerError
from pruner.formats.safetensors.model_folder import ModelFolder
from pruner.inference.runtimes import ONNX
from pruner.weights.groups import removed_indices
from tests.pruner.models.transformers.folders import batch_for, open_folder, skip, stock_module

opened = cache(open_folder)

KEY_VALUE_HEADS = "num_attention_heads and num_key_value_heads"
PHI3 = {"architecture": "Phi3ForCausalLM", "pad_token_id": 0}
CASES = {
    # The folder, then for each setting its groups and their width.
    "bert": ("bert", {}, {"intermediate_size": (2, 40)}),
    "distilbert": ("distilbert", {}, {"hidden_dim": (2, 40)}),
    "gpt2": ("gpt2", {}, {"n_inner": (2, 64)}),
    "vit": ("vit", {}, {"num_attention_heads": (2, 4), "intermediate_size": (2, 40)}),
    "t5": ("t5", {}, {"d_ff": (4, 40)}),
    "gated t5": ("t5", {"feed_forward_proj": "gated-gelu"}, {"d_ff": (4, 40)}),
    "llama": ("llama", {}, {KEY_VALUE_HEADS: (2, 2), "intermediate_size": (2, 40)}),
    "fused": ("llama", PHI3, {"intermediate_size": (2, 40)}),
    "fractional ratio": ("swin", {}, {"mlp_ratio": (4, 32)}),
    "ratio": ("dinov2", {}, {"mlp_ratio": (2, 64)}),
}


def logits(folder, batch):
    module = stock_module(folder).requires_grad_(False)
    arguments = {name: torch.tensor(values) for name, values in batch.items()}
    if module.config.is_encoder_decoder:
        return module(**arguments, labels=arguments["input_ids"]).logits
    result = module(**arguments)
    return result.get("logits", result.get("pooler_output"))


def write_silenced(checkpoint, kept, values, destination):
    silenced = dict(values)
    for name, axes in removed_indices(kept, ["reads"]).items():
        [(axis, indices)] = axes.items()
        silenced[name] = values.get(name, checkpoint.read(name)).copy()
        silenced[name].swapaxes(0, axis)[indices] = 0
    checkpoint.write_copy(destination, silenced, silenced.get)


def uneven_units(groups):
    """Other units, and another number of them, in each group."""
    random = np.random.default_rng(2)
    return {
        group: random.permutation(group.width) <= index % (group.width - 1)
        for index, group in enumerate(groups)
    }


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "settings", "expected"), CASES.values(), ids=CASES)
def test_a_cut_model_reloads_and_equals_the_silenced_one(
    folder_of, tmp_path, kind, settings, expected
):
    folder = folder_of(kind, **settings)
    model, checkpoint = opened(folder), ModelFolder(folder)
    groups = [group for group in model.groups() if not (group.obstacle or group.config_obstacle)]
    for setting, (count, width) in expected.items():
        assert [group.width for group in groups if group.setting == setting] == [width] * count

    random = np.random.default_rng(1)
    kept = {group: random.permutation(group.width) < group.width // 2 for group in groups}
    reader = groups[0].cuts_that("reads")[0].tensor
    values = {reader: 2 * checkpoint.read(reader)}
    cut = model.with_values(values).cut(kept)
    cut.save(tmp_path / "cut", checkpoint, values)
    write_silenced(checkpoint, kept, values, tmp_path / "silenced")
    batch = batch_for(model, samples=1)
    wanted = logits(tmp_path / "silenced", batch)
    np.testing.assert_allclose(logits(tmp_path / "cut", batch), wanted, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(cut.run(batch)[0], wanted, rtol=1e-4, atol=1e-5)
    assert cut.parameters == stock_module(tmp_path / "cut").num_parameters() < model.parameters


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "widths"),
    [
        *((kind, [4, 4, 40, 40]) for kind in ("bert", "distilbert", "vit")),
        ("gpt2", [4, 4, 64, 64]),
        ("llama", [2, 2, 40, 40]),
        ("qwen3", [2, 2, 40, 40]),
        ("resnet", [4, 4, 4, 4, 8, 8, 8]),
    ],
)
def test_each_layer_can_have_its_own_heads_and_width(folder_of, tmp_path, kind, widths):
    model = opened(folder_of(kind))
    assert sorted(group.width for group in model.groups() if not group.obstacle) == widths
    kept = uneven_units(model.groups())
    write_silenced(ModelFolder(folder_of(kind)), kept, {}, tmp_path / "silenced")
    batch, cut = batch_for(model), model.cut(kept)
    wanted = logits(tmp_path / "silenced", batch)
    np.testing.assert_allclose(cut.run(batch)[0], wanted, rtol=1e-4, atol=1e-5)

    with pytest.raises(PrunerError, match=r"config\.json.*\.onnx"):
        cut.save(tmp_path / "cut", ModelFolder(folder_of(kind)), ())
    assert not (tmp_path / "cut").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "distilbert", "gpt2", "llama", "qwen3", "vit"])
def test_fewer_heads_and_layers_run_in_onnx_runtime(folder_of, tmp_path, kind):
    model = opened(folder_of(kind))
    kept, first = uneven_units(model.groups()), model.residual_layers()[0]
    ONNX.export(model.cut(kept).without_layers([first.name]), tmp_path / "m.onnx", None, None)

    write_silenced(ModelFolder(folder_of(kind)), kept, {}, tmp_path / "silenced")
    module = skip(stock_module(tmp_path / "silenced"), first.path).requires_grad_(False)
    batch = batch_for(model)
    wanted = module(**{name: torch.tensor(values) for name, values in batch.items()}).logits
    [found] = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, batch)
    real = batch["attention_mask"] == 1 if found.ndim == 3 else ...
    np.testing.assert_allclose(found[real], wanted.numpy()[real], rtol=1e-4, atol=1e-4)


def test_a_cut_model_can_be_cut_again_and_trained(folder_of):
    model = opened(folder_of("gpt2"))
    once = model.cut({group: np.arange(group.width) != 1 for group in model.groups()})
    twice = once.cut({group: np.arange(group.width) != 1 for group in once.groups()})
    direct = model.cut({g: ~np.isin(np.arange(g.width), [1, 2]) for g in model.groups()})
    batch, name = batch_for(model), "transformer.h.1.attn.c_attn.weight"
    assert [group.width for group in twice.groups()] == [2, 2, 62, 62]
    np.testing.assert_array_equal(twice.run(batch)[0], direct.run(batch)[0])

    student = twice.student([name])
    [gradient] = student.gradients(batch, lambda found: found.outputs[0][1, 0]).values()
    assert gradient.shape == (16, 3 * 2 * 4)
    student.weights[name].assign_sub(gradient)
    trained = twice.with_values({name: student.weights[name].numpy()})
    [expected], [actual] = student.activations(batch).outputs, trained.activations(batch).outputs
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    assert not np.allclose(trained.run(batch)[0], twice.run(batch)[0])


@pytest.mark.slow
def test_only_the_config_forbids_fewer_heads_in_bert(folder_of):
    heads = opened(folder_of("bert")).groups()[0]
    assert (heads.name, heads.obstacle) == ("bert.encoder.layer.0.attention.self.query", None)
    assert "cannot state fewer heads" in heads.config_obstacle


def test_a_group_goes_by_stored_names(folder_of):
    group = next(found for found in opened(folder_of("vit")).groups() if found.width == 40)
    assert [str(cut) for cut in group.cuts] == [
        "vit.encoder.layer.0.intermediate.dense.weight, axis 0: produces",
        "vit.encoder.layer.0.intermediate.dense.bias, axis 0: carries",
        "vit.encoder.layer.0.output.dense.weight, axis 1: reads",
    ]


def test_widths_are_those_that_the_config_can_state(folder_of):
    def widths(folder, setting):
        return {group.widths for group in opened(folder).groups() if group.setting == setting}

    assert widths(folder_of("dinov2"), "mlp_ratio") == {(16, 32, 48, 64)}
    assert widths(folder_of("llama", num_key_value_heads=4), KEY_VALUE_HEADS) == {(1, 2, 4)}
    assert widths(folder_of("bert"), "intermediate_size") == {None}


@pytest.mark.parametrize(
    ("kind", "settings", "name", "reason"),
    [
        # All of a stack's layers share the position bias of the first one's heads.
        ("t5", {}, "num_heads", "a trial cut did not"),
        (
            "llama",
            {"architecture": "MixtralForCausalLM", "num_local_experts": 2},
            "intermediate_size",
            "converts its tensors",
        ),
    ],
)
def test_what_cannot_be_cut_has_an_obstacle(folder_of, kind, settings, name, reason):
    groups = opened(folder_of(kind, **settings)).groups()
    [obstacle] = {group.obstacle for group in groups if name in (group.name, group.setting)}
    assert reason in obstacle


@pytest.mark.slow
def test_a_nested_config_has_dotted_keys(tmp_path):
    tower = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    tower["num_attention_heads"] = 1
    text, vision = {**tower, "vocab_size": 20}, {**tower, "image_size": 8, "patch_size": 4}
    CLIPModel(CLIPConfig(text_config=text, vision_config=vision)).save_pretrained(tmp_path / "in")
    model = open_folder(tmp_path / "in")
    kept = {group: np.arange(12) < 5 for group in model.groups() if not group.obstacle}
    model.cut(kept).save(tmp_path / "cut", ModelFolder(tmp_path / "in"), ())
    config = stock_module(tmp_path / "cut").config
    assert config.text_config.intermediate_size == config.vision_config.intermediate_size == 5


def test_a_model_with_no_such_width_says_so(folder_of):
    with pytest.raises(PrunerError, match=r"nothing can be cut.*`sparsity`"):
        opened(folder_of("gpt2", n_layer=0, n_head=1)).groups()
