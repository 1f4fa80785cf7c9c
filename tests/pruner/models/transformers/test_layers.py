import json
from functools import cache

import numpy as np
import pytest
import torch

from pruner.errors import PrunerError
from pruner.formats.safetensors.model_folder import ModelFolder
from tests.pruner.models.transformers.folders import batch_for, open_folder, skip, stock_module

opened = cache(open_folder)

THREE = {"num_hidden_layers": 3}
WINDOWS = {**THREE, "use_sliding_window": True, "sliding_window": 2, "max_window_layers": 1}
EXPERTS = {"architecture": "Qwen3MoeForCausalLM", "num_experts": 2, "num_experts_per_tok": 1}
EXPERTS |= {**THREE, "moe_intermediate_size": 8, "mlp_only_layers": (1,)}
CASES = {
    # The folder, the layer's stored name, and its path in the stock module if that differs.
    "bert": ("bert", {}, "bert.encoder.layer.0", None),
    "distilbert": ("distilbert", {}, "distilbert.transformer.layer.0", None),
    "gpt2": ("gpt2", {}, "transformer.h.0", None),
    "llama": ("llama", THREE, "model.layers.1", None),
    "a list of layer types": ("qwen3", WINDOWS, "model.layers.0", None),
    "a list of indices": ("qwen3", EXPERTS, "model.layers.0", None),
    "vit": ("vit", {}, "vit.encoder.layer.0", "vit.layers.0"),
    "a backbone": (
        "dinov2",
        {"architecture": "Dinov2ForImageClassification"},
        "dinov2.encoder.layer.0",
        None,
    ),
    "t5": ("t5", {}, "decoder.block.1", None),
    "resnet": ("resnet", {}, "resnet.encoder.stages.0.layers.1", None),
}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def logits(module, batch):
    arguments = {name: torch.tensor(values) for name, values in batch.items()}
    if module.config.is_encoder_decoder:
        arguments["labels"] = arguments["input_ids"]
    return module.requires_grad_(False)(**arguments).logits


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "settings", "name", "path"), CASES.values(), ids=CASES)
def test_a_model_without_a_layer_reloads_and_equals_the_one_that_skips_it(
    folder_of, tmp_path, kind, settings, name, path
):
    folder = folder_of(kind, **settings)
    model = opened(folder)
    batch, shorter = batch_for(model, samples=1), model.without_layers([name])
    shorter.save(tmp_path / "out", ModelFolder(folder), ())
    reloaded, skipping = stock_module(tmp_path / "out"), skip(stock_module(folder), path or name)

    expected = logits(skipping, batch)
    assert not np.allclose(model.run(batch)[0], expected, atol=1e-3)
    assert_close(logits(reloaded, batch), expected)
    assert_close(shorter.run(batch)[0], expected)
    assert_close(model.skipping([name]).run(batch)[0], expected)
    assert shorter.parameters == reloaded.num_parameters() < model.parameters
    if reloaded.can_generate():
        options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
        tokens = torch.tensor(batch["input_ids"])
        assert torch.equal(
            reloaded.generate(tokens, **options), skipping.generate(tokens, **options)
        )


def test_edits_chain_in_any_order_and_keep_the_original_names(folder_of, tmp_path):
    stock_module(folder_of("llama", **THREE)).save_pretrained(tmp_path / "in", max_shard_size="2KB")
    model, checkpoint = open_folder(tmp_path / "in"), ModelFolder(tmp_path / "in")
    batch = {"input_ids": np.arange(4, 12)[None]}
    kept = {group: np.arange(group.width) % 2 == 1 for group in model.groups()}
    norms = [f"model.layers.{index}.input_layernorm.weight" for index in range(3)]
    values, dropped = {name: -checkpoint.read(name) for name in norms}, ["model.layers.0"]

    one = model.with_values(values).cut(kept).without_layers(dropped)
    other = model.without_layers(dropped).cut(kept).with_values(values)
    other.save(tmp_path / "out", checkpoint, values)

    assert_close(one.run(batch)[0], other.run(batch)[0])
    assert_close(one.run(batch)[0], logits(stock_module(tmp_path / "out"), batch))
    assert [layer.name for layer in one.residual_layers()] == ["model.layers.1", "model.layers.2"]
    assert {group.name.split(".")[2] for group in one.groups()} == {"1", "2"}
    assert list(one.student(norms).weights) == norms[1:]
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_parameters"] == one.parameters
    assert {*index["weight_map"].values()} == {p.name for p in tmp_path.glob("out/*.safetensors")}


def test_a_model_that_would_not_generate_is_not_saved(folder_of):
    shorter = opened(folder_of("t5")).without_layers(["encoder.block.1"])
    assert "cannot generate" in shorter.config_obstacle()


@pytest.mark.parametrize("index", [1, 2])
def test_hidden_states_keep_their_names(folder_of, index):
    numbers = [0, 1, 3]  # The last state is the one that the head reads, so it always stays.
    folder, name = folder_of("bert", **THREE), f"bert.encoder.layer.{index}"
    batch = batch_for(opened(folder), samples=1)
    states = opened(folder).without_layers([name]).activations(batch).states
    module = skip(stock_module(folder), name).requires_grad_(False)
    expected = module(torch.tensor(batch["input_ids"]), output_hidden_states=True).hidden_states
    assert list(states) == [f"hidden_states.{number}" for number in numbers]
    for number in numbers:
        assert_close(states[f"hidden_states.{number}"], expected[number][0])


@pytest.mark.parametrize(
    ("kind", "settings", "name", "reason"),
    [
        ("t5", {}, "decoder.block.0", "later layers read"),
        ("resnet", {}, "resnet.encoder.stages.1.layers.0", "another shape"),
        (
            "encoder",
            {"architecture": "AlbertModel", "embedding_size": 8},
            "encoder.albert_layer_groups.0.albert_layers.0",
            "shared",
        ),
        ("bert", {}, "bert.encoder.layer.2", "no such layer"),
    ],
)
def test_a_layer_that_cannot_be_dropped_says_why(folder_of, kind, settings, name, reason):
    with pytest.raises(PrunerError, match=f"{name} cannot be dropped: .*{reason}"):
        opened(folder_of(kind, **settings)).without_layers([name])


@pytest.mark.parametrize(
    ("kind", "settings", "first", "last"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "transformer.h.0", "transformer.h.1"),
        ("swin", {}, "swin.encoder.layers.0.blocks.0", "swin.encoder.layers.0.blocks.1"),
    ],
)
def test_layers_that_depend_on_their_position_are_not_renumbered(
    folder_of, tmp_path, kind, settings, first, last
):
    folder = folder_of(kind, **settings)
    model = opened(folder)
    assert model.without_layers([last]).config_obstacle() is None
    assert "no layer is left" in model.without_layers([first, last]).config_obstacle()
    with pytest.raises(PrunerError, match=r"depend on their position.*\.onnx"):
        model.without_layers([first]).save(tmp_path / "out", ModelFolder(folder), ())
