import numpy as np
import pytest

from pruner import PrunerError
from pruner.formats.stored_array import StoredArray
from pruner.weights.name_roles import guess_tensor, guess_tensors

GUESSES = [
    # GPT-2, Llama, GPT-NeoX, OPT, T5, BERT and Whisper
    ("wte.weight", (50, 8), "embedding", "io"),
    ("transformer.wpe.weight", (50, 8), "embedding", "io"),
    ("h.0.attn.bias", (1, 1, 9, 9), "buffer", None),
    ("h.0.attn.c_attn.bias", (24,), "bias", None),
    ("h.0.ln_1.weight", (8,), "norm", None),
    ("ln_f.bias", (8,), "norm", None),
    ("model.embed_tokens.weight", (50, 8), "embedding", "io"),
    ("model.layers.0.self_attn.k_proj.weight", (4, 8), "kernel", "oi"),
    ("model.layers.0.self_attn.rotary_emb.inv_freq", (4,), "buffer", None),
    ("model.layers.0.mlp.up_proj.weight_scale_inv", (4, 4), "quantised", None),
    ("lm_head.weight", (50, 8), "kernel", "oi"),
    ("gpt_neox.embed_in.weight", (50, 8), "embedding", "io"),
    ("embed_out.weight", (50, 8), "kernel", "oi"),
    ("decoder.embed_positions.weight", (50, 8), "embedding", "io"),
    ("shared.weight", (50, 8), "embedding", "io"),
    ("block.0.SelfAttention.relative_attention_bias.weight", (32, 8), "embedding", "io"),
    ("bert.embeddings.token_type_embeddings.weight", (2, 8), "embedding", "io"),
    ("bert.embeddings.LayerNorm.gamma", (8,), "norm", None),
    ("encoder.embedding_hidden_mapping_in.weight", (8, 4), "kernel", "oi"),
    ("final_logits_bias", (1, 50), "bias", None),
    ("encoder.conv1.weight", (8, 4, 3), "kernel", "ois"),
    # Vision
    ("layer2.0.downsample.0.weight", (8, 4, 1, 1), "kernel", "oiss"),
    ("layer2.0.downsample.1.weight", (8,), "norm", None),
    ("layer2.0.downsample.1.running_var", (8,), "buffer", None),
    ("blocks.0.conv_dw.weight", (8, 1, 3, 3), "depthwise", "oiss"),
    ("patch_embed.proj.weight", (8, 3, 4, 4), "kernel", "oiss"),
    ("embeddings.patch_embedding.weight", (8, 3, 4, 4), "kernel", "oiss"),
    ("pos_embed", (1, 50, 8), "embedding", None),
    ("cls_token", (1, 1, 8), "other", None),
    ("attn.relative_position_bias_table", (49, 3), "bias", None),
    ("decoder.deconv1.weight", (8, 4, 3, 3), "kernel", "ioss"),
    # PyTorch's own layers, and free parameters
    ("attn.in_proj_weight", (24, 8), "kernel", "oi"),
    ("lstm.weight_hh_l0_reverse", (32, 8), "kernel", "oi"),
    ("mixer.A_log", (8, 4), "other", None),
    ("optimizer.state.fc.weight", (8, 4), "optimizer", None),
    # Keras, Flax, TensorFlow 1 and plain NumPy
    ("dense/kernel:0", (4, 8), "kernel", "io"),
    ("params.Conv_0.kernel", (3, 3, 4, 8), "kernel", "ssio"),
    ("conv2d_transpose/kernel", (3, 3, 8, 4), "kernel", "ssoi"),
    ("conv1/weights", (3, 3, 4, 8), "kernel", "ssio"),
    ("conv1/depthwise_weights", (3, 3, 4, 1), "depthwise", "ssio"),
    ("attention/query/kernel", (8, 2, 4), "kernel", "ioo"),
    ("attention/out/kernel", (2, 4, 8), "kernel", "iio"),
    ("attention/query/bias", (2, 4), "bias", None),
    ("gru/bias", (2, 24), "bias", None),
    ("embedding/embeddings", (50, 8), "embedding", "io"),
    ("dense/kernel/Adam_1", (4, 8), "optimizer", None),
    ("W1", (4, 8), "kernel", "io"),
    ("b1", (1, 8), "bias", None),
    ("arr_0", (4, 8), "kernel", "io"),
]


@pytest.mark.parametrize(("name", "shape", "role", "layout"), GUESSES)
def test_role_and_layout(name, shape, role, layout):
    guess = guess_tensor(name, shape, "float32")
    assert (guess.role, guess.layout, guess.assumed) == (role, layout, True)


def layouts(shapes):
    arrays = [StoredArray(name, shape, np.dtype("f4"), 0) for name, shape in shapes.items()]
    return {tensor.name: tensor.layout for tensor in guess_tensors(arrays)}


GPT2_BLOCK = {
    "attn.c_attn": (8, 24),
    "attn.c_proj": (8, 8),
    "mlp.c_fc": (8, 32),
    "mlp.c_proj": (32, 8),
}


def test_shapes_tell_gpt2_from_models_that_borrow_its_names():
    gpt2 = {f"h.0.{name}.weight": shape for name, shape in GPT2_BLOCK.items()}
    linear = {f"clip.0.{name}.weight": shape[::-1] for name, shape in GPT2_BLOCK.items()}
    linear["lm_head.weight"] = (50, 8)
    assert layouts(gpt2 | linear) == dict.fromkeys(gpt2, "io") | dict.fromkeys(linear, "oi")


def test_a_bias_shows_the_output_axis():
    assert layouts({"up.weight": (8, 4, 2, 2), "up.bias": (4,)})["up.weight"] == "ioss"
    assert layouts({"up.weight": (4, 4, 2, 2), "up.bias": (4,)})["up.weight"] == "oiss"


def test_an_endless_name_is_refused():
    with pytest.raises(PrunerError, match="over 1,000 characters"):
        guess_tensor("weight" * 100_000, (4, 4), "float32")
