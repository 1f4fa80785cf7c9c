"""Roles in transformers checkpoints, judged by the modules that own the tensors."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks.roles_survey import judge
from pruner import Recipe, prune_checkpoint

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from benchmarks import roles_owners  # noqa: E402

# For each kind of trap, some classes and the true role and layout that they must show.
TRAPS = {
    ("router", None): ["MixtralModel", "Qwen2MoeModel", "SwitchTransformersModel"],
    ("kernel", "soi"): ["GraniteMoeModel", "JetMoeModel", "Qwen3VLMoeTextModel"],
    ("kernel", "sio"): ["GptOssModel", "Llama4TextModel", "AriaTextModel"],
    ("embedding", None): ["SamModel", "CTRLModel", "CanineModel"],
    ("kernel", "ios"): ["EncodecModel", "UnivNetModel"],
    ("kernel", "ioss"): ["DPTForDepthEstimation", "EomtForUniversalSegmentation"],
    ("kernel", "io"): ["GPT2Model", "DbrxModel"],
    ("kernel", "ioo"): ["XLNetModel"],
}
TINY = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.slow
@pytest.mark.parametrize(("trap", "name"), [(t, n) for t, names in TRAPS.items() for n in names])
def test_guesses_match_the_true_modules(trap, name):
    verdicts = list(judge(roles_owners.saved_tensors(roles_owners.build(name))))
    assert trap in {(verdict.role, verdict.layout) for verdict in verdicts}
    # A first layer on one channel cannot be told from a depthwise one, and stays dense.
    assert [v for v in verdicts if v.outcome != "right" and v.guess.role != "depthwise"] == []


def saved(model_type, folder, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **TINY, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder / "dense")
    return model


def pruned(folder, **recipe):
    report = prune_checkpoint(folder / "dense", folder / "pruned", Recipe(**recipe))
    return report, transformers.AutoModelForCausalLM.from_pretrained(folder / "pruned")


def test_a_router_comes_through_whole(tmp_path):
    dense = saved("mixtral", tmp_path, **EXPERTS).model.layers[0].mlp
    block = pruned(tmp_path, sparsity=0.5)[1].model.layers[0].mlp
    assert torch.equal(block.gate.weight, dense.gate.weight)
    assert (block.experts.down_proj == 0).float().mean() == 0.5


@pytest.mark.parametrize(("model_type", "inputs"), [("granitemoe", 2), ("gpt_oss", 1)])
def test_fused_experts_get_their_pattern_along_their_inputs(model_type, inputs, tmp_path):
    saved(model_type, tmp_path, **EXPERTS)
    report, model = pruned(tmp_path, pattern="2:4")
    experts = [weight for weight in model.parameters() if weight.ndim == 3]
    assert len(experts) == 2
    for weight in experts:
        assert ((weight != 0).movedim(inputs, -1).reshape(-1, 4).sum(1) == 2).all()
    assert report.warnings == ()


def test_a_stored_head_stays_tied(tmp_path):
    saved("llama", tmp_path, tie_word_embeddings=True)
    file = tmp_path / "dense/model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, file)
    _, model = pruned(tmp_path, sparsity=0.5)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    np.testing.assert_array_equal(model.lm_head.weight.data, tensors["model.embed_tokens.weight"])
