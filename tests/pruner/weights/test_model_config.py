"""What `config.json` and a tensor's neighbours change about a guess."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from pruner import PruningWarning, Recipe, prune_checkpoint
from pruner.formats import open_checkpoint

TIED = {"tie_word_embeddings": True}
TABLE = (32, 8)


def write(folder, layouts, config):
    """`layouts` has each tensor's shape, with a type at its end if that is not float32."""
    random, tensors = np.random.default_rng(0), {}
    for name, shape in {"mlp.up.weight": (16, 8), **layouts}.items():
        *shape, dtype = (*shape, "float32") if isinstance(shape[-1], int) else shape
        tensors[name] = random.uniform(1, 100, shape).astype(dtype)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


@pytest.mark.parametrize(
    ("config", "head", "table"),
    [
        (TIED, "lm_head", "model.embed_tokens"),
        (TIED, "cls.predictions.decoder", "bert.embeddings.word_embeddings"),
        (TIED, "proj_out", "model.decoder.embed_tokens"),
        (TIED, "decoder.embed_tokens", "shared"),
        ({"text_config": TIED}, "language_model.lm_head", "language_model.model.embed_tokens"),
        ({"transformers_version": "4.30.0"}, "lm_head", "transformer.wte"),
    ],
)
def test_a_tied_copy_takes_the_mask_of_its_table(config, head, table, tmp_path):
    head, table = f"{head}.weight", f"{table}.weight"
    write(tmp_path / "a", {head: TABLE, table: TABLE, "embed_positions.weight": TABLE}, config)
    recipe = Recipe(sparsity=0.5, rules=[{"match": table, "role": "kernel"}])
    assert prune_checkpoint(tmp_path / "a", tmp_path / "b", recipe)[head].follows == table
    with open_checkpoint(tmp_path / "b") as pruned:
        np.testing.assert_array_equal(pruned.read(head) == 0, pruned.read(table) == 0)


def dry_run(folder):
    return prune_checkpoint(folder, None, Recipe(sparsity=0.5), dry_run=True)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"tie_word_embeddings": False, "transformers_version": "4.30.0"},
        {"transformers_version": "5.0.0"},
        {"text_config": "llama", "model_type": ["odd"], "quantization_config": None},
    ],
)
def test_a_head_that_is_not_tied_is_a_kernel(config, tmp_path):
    write(tmp_path / "a", {"lm_head.weight": TABLE, "embed_tokens.weight": TABLE}, config)
    assert dry_run(tmp_path / "a")["lm_head.weight"].sparsity == 0.5


def test_a_tied_head_that_is_stored_alone_is_the_embedding(tmp_path):
    write(tmp_path / "a", {"lm_head.weight": TABLE, "wpe.weight": (9, 8)}, TIED)
    assert dry_run(tmp_path / "a")["lm_head.weight"].role == "embedding"


BFLOAT16 = ml_dtypes.bfloat16
QUANTISED = {
    "bitsandbytes": {
        "weight": (64, 1, BFLOAT16),
        "weight.absmax": (4,),
        "weight.quant_state.bitsandbytes__nf4": (70, "uint8"),
    },
    "bitsandbytes, state elsewhere": {"weight": (64, 1, BFLOAT16)},
    "gptq": {"qweight": (4, 8, "int32"), "qzeros": (2, 1, "int32"), "scales": (2, 8, "float16")},
    "compressed-tensors": {"weight": (8, 8), "weight_scale": (8, 2)},
    "mlx": {"weight": (8, 2, "uint32"), "scales": (8, 2), "biases": (8, 2)},
    "mxfp4": {"down_proj_blocks": (2, 8, 2, 16, "uint8"), "down_proj_scales": (2, 8, 2, "uint8")},
    "aqlm": {"codes": (8, 2, 1, "int16"), "codebooks": (1, 16, 1, 4), "scales": (8, 1, 1, 1)},
}


@pytest.mark.parametrize("method", QUANTISED)
def test_no_rule_touches_a_quantised_layer(method, tmp_path):
    layer = {f"proj.{name}": shape for name, shape in QUANTISED[method].items()}
    dense = write(tmp_path / "a", layer, {"quantization_config": {"quant_method": method}})
    recipe = Recipe(sparsity=0.5, rules=[{"match": "*", "role": "kernel"}])
    with pytest.warns(PruningWarning, match=r"proj\.\w+ is quantised and stays dense"):
        prune_checkpoint(tmp_path / "a", tmp_path / "b", recipe)
    with open_checkpoint(tmp_path / "b") as pruned:
        assert [n for n in dense if pruned.read(n).tobytes() != dense[n].tobytes()] == [
            "mlp.up.weight"
        ]


def test_a_matrix_of_indices_makes_no_layer_quantised(tmp_path):
    kernels = {f"net.{name}.weight": (8, 8) for name in ("scale", "scale1.conv", "zero_convs.0")}
    write(tmp_path / "a", {"net.position_index": (8, 8, "int32"), **kernels}, {})
    with open_checkpoint(tmp_path / "a") as checkpoint:
        assert "quantised" not in {info.role for info in checkpoint.tensors}


def test_a_scale_is_found_without_a_layer_in_its_name(tmp_path):
    write(tmp_path / "a", {"w1": (8, 8, "int8"), "w1_scale": (4, 8), "w2_scale": (4, 8)}, {})
    with open_checkpoint(tmp_path / "a") as checkpoint:
        assert [x.name for x in checkpoint.tensors if x.role == "quantised"] == ["w1_scale"]


@pytest.mark.parametrize(
    "layer",
    [
        {"a/kernel": (8, 8, "int8"), "a/kernel_scale": (4, 8)},
        {"a/kernel:0": (8, 8, "int8"), "a/scale:0": (4, 8), "a/offset:0": (4, 8)},
        {"a/kernel": (4, 8, "int8"), "a/kernel_scale": (2, 8), "a/kernel_zero": (2, 8)},
        {"v1.0/a/kernel/qvalue": (8, 8, "int8"), "v1.0/a/kernel/scale": (4, 8)},
        {"a/embeddings": (8, 8, "int8"), "a/embeddings_scale": (8, 2)},
        {"a/kernel": (8, 8, "uint8"), "a/kernel_min": (4, 8), "a/kernel_absmax": (4, 8)},
        {"a/kernel/qvalue/value": (8, 8, "int8"), "a/kernel/scale/value": (4, 8)},
        {"a.weight": (8, 8, "int8"), "a.scales.weight": (4, 8), "a.scale_weight": (4, 8)},
    ],
)
def test_a_quantised_layer_is_found_under_other_names(layer, tmp_path):
    write(tmp_path / "a", {**layer, "b/kernel": (8, 8)}, {})
    with open_checkpoint(tmp_path / "a") as checkpoint:
        roles = {info.name: info.role for info in checkpoint.tensors}
    assert roles == {
        **dict.fromkeys(layer, "quantised"),
        "b/kernel": "kernel",
        "mlp.up.weight": "kernel",
    }


@pytest.mark.parametrize(
    ("config", "shapes", "layout"),
    [
        ({}, {"gate_up_proj": (4, 8, 16), "down_proj": (4, 8, 8)}, "sio"),
        ({}, {"gate_up_proj": (4, 16, 8), "down_proj": (4, 8, 8)}, "soi"),
        ({"text_config": {"model_type": "llama4_text"}}, {"down_proj": (4, 8, 8)}, "sio"),
    ],
)
def test_experts_show_their_order_by_their_shapes_or_the_model_type(
    config, shapes, layout, tmp_path
):
    write(tmp_path / "a", {f"mlp.experts.{n}": shape for n, shape in shapes.items()}, config)
    assert dry_run(tmp_path / "a")["mlp.experts.down_proj"].layout == layout


@pytest.mark.parametrize(
    ("shapes", "role"),
    [
        ({"ffn.gate.weight": (4, 8)}, "router"),
        ({"ffn.gate.weight": (60, 8), "ffn.experts.0.up.weight": (64, 8)}, "router"),
        ({"ffn.gate.weight": (32, 8)}, "kernel"),
        ({"class_embed.weight": (4, 8), "class_embed.bias": (4,)}, "kernel"),
        ({"class_embed.weight": (4, 8)}, "embedding"),
        ({"query_tokens": (1, 4, 8), "mlp.up.bias": (16,)}, "other"),
    ],
)
def test_neighbours_tell_what_a_name_leaves_open(shapes, role, tmp_path):
    write(tmp_path / "a", shapes, {})
    assert dry_run(tmp_path / "a")[next(iter(shapes))].role == role
