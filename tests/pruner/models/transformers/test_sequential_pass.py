import pickle
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import tensorflow as tf
import torch

from pruner.data.disk_list import DiskList
from pruner.formats.safetensors.model_folder import ModelFolder
from tests.pruner.models.transformers.folders import (
    KINDS,
    batch_for,
    open_folder,
    skip,
    stock_module,
)


def kernels_of(folder):
    return [info.name for info in ModelFolder(folder).tensors if info.role == "kernel"]


def on_disk(batches):
    disk_list = DiskList()
    for batch in batches:
        disk_list.append(batch)
    return disk_list


def start(folder, kernels=None):
    model = open_folder(folder)
    batches = [batch_for(model, 3, seed=1), batch_for(model, 4, seed=2)]
    return closing(model.sequential_pass(kernels or kernels_of(folder), on_disk(batches))), batches


def layer_holding(module, values):
    [layer] = [
        layer
        for layer in module.modules()
        if isinstance(getattr(layer, "weight", None), torch.Tensor)
        and np.array_equal(layer.weight.detach(), values)
    ]
    return layer


def hooked(module, layer, batch):
    """The layer's inputs in a plain forward pass, with channels last and no padding."""
    observed_inputs = []
    arguments = {name: torch.tensor(values) for name, values in batch.items()}
    if module.config.is_encoder_decoder:
        arguments["labels"] = arguments["input_ids"]
    with layer.register_forward_pre_hook(lambda _, args: observed_inputs.append(args[0].clone())):
        module.requires_grad_(False)(**arguments)
    if "attention_mask" not in batch:
        return [
            x.movedim(1, -1) if isinstance(layer, torch.nn.Conv2d) else x for x in observed_inputs
        ]
    mask = arguments["attention_mask"].bool()
    assert not mask.all()
    return [
        x[mask] if x.ndim == 3 else x[mask.flatten()] if len(x) == mask.numel() else x
        for x in observed_inputs
    ]


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def thinned(values):
    return values * (np.random.default_rng(0).random(values.shape) < 0.6)


def check_inputs(folder, every=1):
    """Prune op after op, here and in a stock model, and compare the inputs of each."""
    read, dense, pruned = ModelFolder(folder).read, stock_module(folder), stock_module(folder)
    opened_pass, batches = start(folder)
    with opened_pass as sequential:
        assert sequential.order
        for index, ops in enumerate(sequential.order):
            observed = list(sequential.observe(ops)) if index % every == 0 else []
            assert len(observed) == (len(batches) if index % every == 0 else 0)
            for op in ops:
                values = read(op.kernel)
                layers = [layer_holding(module, values) for module in (dense, pruned)]
                for batch, pair in zip(batches, observed, strict=False):
                    assert (pair[0] is pair[1]) == (index == 0)
                    for observed_inputs, module, layer in zip(
                        pair, (dense, pruned), layers, strict=True
                    ):
                        assert_same(observed_inputs.inputs, hooked(module, layer, batch))
            for op in ops:
                values = read(op.kernel)
                layer_holding(pruned, values).weight.data = torch.tensor(thinned(values))
                sequential.substitute(op.kernel, tf.constant(thinned(values)))
        return sequential


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("swin", "qwen3")])
def test_inputs_are_those_of_forward_hooks(folder_of, kind):
    sequential = check_inputs(folder_of(kind))
    assert not sequential.obstacles
    found = [op.kernel for ops in sequential.order for op in ops]
    assert sorted(found) == sorted(kernels_of(folder_of(kind)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "resnet"])
def test_ops_may_be_left_out(folder_of, kind):
    check_inputs(folder_of(kind), every=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "name"),
    [
        ("bert", {}, "bert.encoder.layer.0"),
        ("llama", {"num_hidden_layers": 3}, "model.layers.1"),
        ("t5", {}, "encoder.block.1"),
        ("resnet", {}, "resnet.encoder.stages.0.layers.1"),
    ],
)
def test_only_the_pruned_side_skips_a_dropped_layer(folder_of, kind, settings, name):
    folder = folder_of(kind, **settings)
    model, read = open_folder(folder), ModelFolder(folder).read
    modules, batch = (stock_module(folder), skip(stock_module(folder), name)), batch_for(model)
    sequential = model.sequential_pass(kernels_of(folder), on_disk([batch]), [name])
    with closing(sequential):
        assert {*sequential.obstacles} == {k for k in kernels_of(folder) if k.startswith(name)}
        for ops in sequential.order:
            [pair] = sequential.observe(ops)
            for observed, module in zip(pair, modules, strict=True):
                layer = layer_holding(module, read(ops[0].kernel))
                assert_same(observed.inputs, hooked(module, layer, batch))


def test_a_shared_layer_is_observed_at_each_call(folder_of):
    sequential = check_inputs(folder_of("encoder", "AlbertModel", embedding_size=8))
    assert len(sequential.order) == 6


def test_rows_of_flattened_tokens_lose_their_padding(folder_of):
    folder = folder_of("llama", "OPTForCausalLM", ffn_dim=40, word_embed_proj_dim=16)
    assert len(check_inputs(folder).order) == 8


def test_a_subclass_that_is_linear_is_a_linear_op(folder_of):
    assert not check_inputs(folder_of("llama", "FalconForCausalLM")).obstacles


def test_an_mlp_that_runs_in_chunks_is_observed_whole(folder_of):
    observed_inputs = []
    for folder in (folder_of("bert"), folder_of("bert", chunk_size_feed_forward=1)):
        with start(folder, ["bert.encoder.layer.1.output.dense.weight"])[0] as sequential:
            observed_inputs.append(
                [x for dense, _ in sequential.observe(sequential.order[0]) for x in dense.inputs]
            )
    assert len(observed_inputs[0]) == 2
    assert_same(*observed_inputs)


def test_tokens_may_come_before_samples(folder_of):
    folder = folder_of("t5", "XLNetModel", n_layer=1, n_head=4, d_inner=40)
    module, (opened_pass, batches) = (
        stock_module(folder),
        start(folder, ["layer.0.ff.layer_1.weight"]),
    )
    observed_inputs, mask = [], batches[0]["attention_mask"] > 0
    module.layer[0].ff.layer_1.register_forward_pre_hook(
        lambda _, args: observed_inputs.append(args[0])
    )
    module(**{name: torch.tensor(values) for name, values in batches[0].items()})
    with opened_pass as sequential:
        assert_same(
            next(sequential.observe(sequential.order[0]))[0].inputs,
            [observed_inputs[0].detach()[mask.T]],
        )


def test_ops_with_one_input_are_parallel(folder_of):
    with start(folder_of("llama"))[0] as sequential:
        names = [[op.kernel.split(".")[-2] for op in ops] for ops in sequential.order]
    layer = [["q_proj", "k_proj", "v_proj"], ["o_proj"], ["gate_proj", "up_proj"], ["down_proj"]]
    assert names == [*layer, *layer, ["lm_head"]]


def batch_norm_gain(norm):
    return norm.weight / (norm.running_var + norm.eps).sqrt()


_BLOCK = "resnet.encoder.stages.1.layers.0"
SUMS = [
    # The linear op, the module whose input or output is the other term, and the gain.
    ("bert", "bert.encoder.layer.1.output.dense", "bert.encoder.layer.1.intermediate", None),
    ("gpt2", "transformer.h.1.attn.c_proj", "transformer.h.1.ln_1", None),
    ("llama", "model.layers.1.mlp.down_proj", "model.layers.1.post_attention_layernorm", None),
    ("t5", "decoder.block.1.layer.1.EncDecAttention.o", "decoder.block.1.layer.1.layer_norm", None),
    (
        "dinov2",
        "encoder.layer.1.mlp.fc2",
        "encoder.layer.1.norm2",
        lambda module: module.encoder.layer[1].layer_scale2.lambda1,
    ),
    (
        "resnet",
        "resnet.encoder.stages.0.layers.1.layer.2.convolution",
        "resnet.encoder.stages.0.layers.1.layer.0.convolution",
        lambda module: batch_norm_gain(
            module.resnet.encoder.stages[0].layers[1].layer[2].normalization
        ),
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "op", "reader", "gain"), SUMS, ids=[row[0] for row in SUMS])
def test_skip_and_gain_are_those_of_the_residual_sum(folder_of, kind, op, reader, gain):
    folder = folder_of(kind)
    modules = stock_module(folder), stock_module(folder)
    opened_pass, batches = start(folder)
    with opened_pass as sequential:
        first = sequential.order[0][0].kernel
        values = ModelFolder(folder).read(first)
        layer_holding(modules[1], values).weight.data = torch.tensor(thinned(values))
        sequential.substitute(first, tf.constant(thinned(values)))
        [ops] = [ops for ops in sequential.order if ops[0].kernel == f"{op}.weight"]
        for batch, pair in zip(batches, sequential.observe(ops), strict=True):
            for observed_inputs, module in zip(pair, modules, strict=True):
                assert_same(
                    [observed_inputs.skip], hooked(module, module.get_submodule(reader), batch)
                )
                assert (observed_inputs.gain is None) == (gain is None)
                if gain:
                    assert_same([observed_inputs.gain], [gain(module)])


def test_a_sum_is_the_target_only_of_its_later_term(folder_of):
    folder = folder_of("resnet")
    block = stock_module(folder).requires_grad_(False).get_submodule(_BLOCK)
    with start(folder)[0] as sequential:
        observed_inputs = {
            ops[0].kernel: next(sequential.observe(ops))[0] for ops in sequential.order
        }
    main, shortcut = (
        observed_inputs[f"{_BLOCK}.{n}.convolution.weight"] for n in ("layer.2", "shortcut")
    )
    assert main.skip is None
    assert_same([main.gain], [batch_norm_gain(block.layer[2].normalization)])
    x = torch.tensor(shortcut.inputs[0].numpy()).movedim(-1, 1)
    assert_same([shortcut.skip], [block.layer(x).movedim(1, -1)])


def test_a_sum_is_found_behind_a_permutation(folder_of):
    folder = folder_of("resnet", "ConvNextModel", num_stages=2)
    layer = stock_module(folder).encoder.stages[0].layers[1].requires_grad_(False)
    prefix = "encoder.stages.0.layers.1"
    with start(folder, [f"{prefix}.dwconv.weight", f"{prefix}.pwconv2.weight"])[0] as sequential:
        first, last = (next(sequential.observe(ops))[0] for ops in sequential.order)
    assert_same([last.skip, last.gain], [first.inputs[0], layer.layer_scale_parameter])


@pytest.mark.parametrize("kind", ["gpt2", "vit", "resnet"])
def test_a_form_gives_the_product_of_its_layer(folder_of, kind):
    folder = folder_of(kind)
    read, module = ModelFolder(folder).read, stock_module(folder).requires_grad_(False)
    with start(folder)[0] as sequential:
        for ops in sequential.order:
            [x], op = next(sequential.observe(ops))[0].inputs, ops[-1]
            y = op.form.rows(x) @ op.form.matrices(tf.constant(read(op.kernel)))
            layer = layer_holding(module, read(op.kernel))
            axis = 1 if isinstance(layer, torch.nn.Conv2d) else -1
            expected = layer(torch.tensor(x.numpy()).movedim(-1, axis)).movedim(axis, -1)
            assert_same(y + (read(op.bias) if op.bias else 0), [expected.flatten(0, -2)])


def test_each_product_runs_once_and_the_cache_does_not_grow(folder_of, monkeypatch):
    products, sizes = Counter(), []
    linear, append = torch.nn.functional.linear, DiskList.append

    def counted(x, weight, bias=None):
        products[weight.data_ptr()] += bool(len(x))
        return linear(x, weight, bias)

    def measured(disk_list, item):
        sizes.append(len(pickle.dumps(item)))
        append(disk_list, item)

    opened_pass, batches = start(folder_of("llama", num_hidden_layers=8))
    monkeypatch.setattr(torch.nn.functional, "linear", counted)
    monkeypatch.setattr(DiskList, "append", measured)
    with opened_pass as sequential:
        for ops in sequential.order:
            list(sequential.observe(ops))
    assert max(products.values()) == len(batches)
    assert max(sizes) < 1.1 * max(sizes[: 4 * len(batches)])


def test_a_late_substitute_still_counts(folder_of):
    folder = folder_of("gpt2")
    module, (opened_pass, batches) = stock_module(folder), start(folder)
    with opened_pass as sequential:
        list(sequential.observe(sequential.order[5]))
        sequential.substitute("transformer.h.0.mlp.c_fc.weight", tf.zeros([16, 64]))
        module.transformer.h[0].mlp.c_fc.weight.data.zero_()
        _, observed_inputs = next(sequential.observe(sequential.order[6]))
    assert_same(
        observed_inputs.inputs, hooked(module, module.transformer.h[1].mlp.c_fc, batches[0])
    )


def test_fused_kernels_are_obstacles_whose_substitutes_count(folder_of):
    folder = folder_of("llama", "MixtralForCausalLM", num_local_experts=2)
    fused = "model.layers.0.block_sparse_moe.experts.1.w2.weight"
    module, (opened_pass, batches) = stock_module(folder), start(folder, [fused, "lm_head.weight"])
    with opened_pass as sequential:
        assert sequential.obstacles == {fused: "transformers does not use it as stored"}
        sequential.substitute(fused, tf.zeros([16, 40]))
        module.model.layers[0].mlp.experts.down_proj.data[1] = 0
        _, observed_inputs = next(sequential.observe(sequential.order[0]))
    assert_same(observed_inputs.inputs, hooked(module, module.lm_head, batches[0]))


@pytest.mark.parametrize(
    ("kind", "architecture", "kernel", "reason"),
    [
        ("gpt2", None, "transformer.wte.weight", "tied"),
        ("gpt2", None, "transformer.wpe.weight", "Embedding cannot be calibrated"),
        ("llama", "MambaForCausalLM", "backbone.layers.0.mixer.dt_proj.weight", "outside"),
        (
            "encoder",
            "ConvBertModel",
            "encoder.layer.0.attention.self.key_conv_attn_layer.pointwise.weight",
            "padding",
        ),
    ],
)
def test_obstacles_give_their_reason(folder_of, kind, architecture, kernel, reason):
    with start(folder_of(kind, architecture), [kernel])[0] as sequential:
        assert not sequential.order
        assert reason in sequential.obstacles[kernel]
