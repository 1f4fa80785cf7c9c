"""Whole runs on tiny Hugging Face folders, checked in stock transformers."""

import json
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import numpy as np
import pytest
import tensorflow as tf
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from pruner import PrunerError, PruningWarning, Recipe, compare, prune_checkpoint
from pruner.models.precision import full_precision
from tests.pruner.models.transformers.folders import make_folder, sentences, stock_module

pytestmark = pytest.mark.usefixtures("times_by_size")
TEXT = {"data": "text.txt"}


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("\n".join(sentences(256)))
    (tmp_path / "images").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(32, 16, 16, 3))):
        Image.fromarray(pixels.astype("uint8")).save(tmp_path / f"images/{number}.png")


def stock_outputs(folder, texts=None):
    module = stock_module(folder)
    if module.main_input_name == "pixel_values":
        torch.manual_seed(0)
        batch = {"pixel_values": 2 * torch.rand(16, 3, 16, 16) - 1}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        texts = texts or [" ".join(sentences(4, seed)) for seed in range(1, 17)]
        padding = {"padding": True} if tokenizer.pad_token else {}
        batch = tokenizer(texts, truncation=True, max_length=12, return_tensors="pt", **padding)
        if module.config.is_encoder_decoder:
            batch["decoder_input_ids"] = torch.roll(batch["input_ids"], 1, 1)
    with torch.no_grad():
        return module(**batch)[0].numpy()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama", "t5", "vit"])
def test_a_shrunk_folder_loads_whole_and_beats_magnitude(tmp_path, kind):
    dense = make_folder(tmp_path / "dense", kind)
    calibration = {"data": "images"} if kind == "vit" else TEXT
    prune_checkpoint(dense, "blind", Recipe(shrink=0.5))

    report = prune_checkpoint(dense, "small", Recipe(shrink=0.5, calibration=calibration))

    before, blind, small = (stock_outputs(tmp_path / name) for name in ("dense", "blind", "small"))
    assert np.linalg.norm(small - before) < np.linalg.norm(blind - before)
    sizes = [stock_module(tmp_path / name).num_parameters() for name in ("dense", "small")]
    assert report.comparison.times_smaller == sizes[0] / sizes[1] > 1.1
    assert report.removed == sizes[0] - sizes[1]


@pytest.mark.slow
def test_only_pruned_tensors_change_and_they_keep_their_names_types_and_shards(tmp_path):
    dense = make_folder(tmp_path / "whole", "llama", dtype=torch.bfloat16)
    stock_module(dense).bfloat16().save_pretrained(dense, max_shard_size="5KB")
    (dense / "model.safetensors").unlink(missing_ok=True)

    report = prune_checkpoint(dense, "out", Recipe(pattern="2:4", calibration=TEXT, recover={}))

    assert len(list(dense.glob("*.safetensors"))) > 1
    for file in dense.iterdir():
        if file.suffix != ".safetensors":
            assert (tmp_path / "out" / file.name).read_bytes() == file.read_bytes()
            continue
        before, after = load_file(file), load_file(tmp_path / "out" / file.name)
        assert {n: (t.shape, t.dtype) for n, t in after.items()} == {
            n: (t.shape, t.dtype) for n, t in before.items()
        }
        for name in after:
            if report[name].block:
                assert ((after[name] == 0).reshape(-1, 4).sum(1) == 2).all()
            elif report[name].role == "embedding":
                assert torch.equal(after[name], before[name])


@pytest.mark.slow
def test_the_comparisons_accuracy_is_that_of_a_plain_script(tmp_path):
    dense, texts = make_folder(tmp_path / "dense", "bert"), sentences(200, seed=1)
    texts = [" ".join(text.split()[:10]) for text in texts]
    labels = stock_outputs(dense, texts).argmax(axis=1)
    lines = (json.dumps({"text": t, "label": int(n)}) for t, n in zip(texts, labels, strict=True))
    (tmp_path / "dev.jsonl").write_text("\n".join(lines))
    settings = {"calibration": TEXT, "evaluation": {"data": "dev.jsonl"}, "recover": {}}

    report = prune_checkpoint(
        dense, "out", Recipe(shrink="auto", goal={"speedup": 1.25}, **settings)
    )

    accuracy = np.mean(stock_outputs(tmp_path / "out", texts).argmax(axis=1) == labels)
    assert (report.comparison.dense, report.comparison.pruned) == (1, accuracy)
    assert report.comparison.times_faster >= 1.25


def test_without_data_torch_is_not_needed_and_with_data_the_extra_is_named(tmp_path, monkeypatch):
    dense = make_folder(tmp_path / "dense", "bert")
    for name in [name for name in sys.modules if name.startswith("pruner.models.transformers")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torch", None)

    assert prune_checkpoint(dense, "plain", Recipe(sparsity=0.5)).comparison is None
    with pytest.raises(PrunerError, match=r"pip install '\.\[hf\]'"):
        prune_checkpoint(dense, "out", Recipe(sparsity=0.5, calibration=TEXT))
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_fused_value_that_is_small_loses_no_more_than_its_query_and_key(tmp_path):
    dense, name = make_folder(tmp_path / "dense", "gpt2"), "transformer.h.0.attn.c_attn.weight"
    weights = load_file(dense / "model.safetensors")
    weights[name][:, 32:] /= 100
    save_file(weights, dense / "model.safetensors", {"format": "pt"})

    prune_checkpoint(dense, "out", Recipe(sparsity=0.5, calibration={**TEXT, "length": 16}))

    zeros = load_file(tmp_path / "out/model.safetensors")[name].numpy() == 0
    query, key, value = zeros.reshape(16, 3, 16).mean(axis=(0, 2))
    assert 0.25 < value <= max(query, key)


@pytest.mark.slow
def test_the_card_of_a_shrunk_model_gives_the_cost_and_no_adapter_is_copied(tmp_path):
    dense = make_folder(tmp_path / "dense", "bert")
    (dense / "README.md").write_text("# Dense")
    (dense / "french").mkdir()
    (dense / "french/adapter_config.json").write_text("{}")
    save_file({"lora_A": torch.ones(2, 40)}, dense / "french/adapter_model.safetensors")

    with pytest.warns(PruningWarning, match="adapters do not fit.*french"):
        report = prune_checkpoint(dense, "out", Recipe(shrink=0.5, calibration=TEXT))

    card = (tmp_path / "out/README.md").read_text()
    assert "were cut out" in card
    assert str(report.comparison) in card
    assert not (tmp_path / "out/french").exists()

    (dense / "french/adapter_config.json").rename(dense / "adapter_config.json")
    with pytest.raises(PrunerError, match=r"holds an adapter.*merge_and_unload"):
        prune_checkpoint(dense, "again", Recipe(shrink=0.5))


def test_a_rule_for_berts_heads_is_told_the_real_cause(tmp_path):
    recipe = Recipe(rules=[{"match": "*.query.weight", "shrink": 0.5}])
    with pytest.raises(PrunerError, match="cannot state fewer heads"):
        prune_checkpoint(make_folder(tmp_path / "dense", "bert"), "out", recipe)


def process_settings():
    return (
        huggingface_hub.constants.HF_HUB_OFFLINE,
        torch.backends.mkldnn.matmul.fp32_precision,
        torch.backends.cudnn.allow_tf32,
        torch.backends.cudnn.conv.fp32_precision,
        tf.config.experimental.tensor_float_32_execution_enabled(),
        transformers.logging.get_verbosity(),
        list(warnings.filters),
    )


@pytest.mark.slow
def test_two_threads_give_the_result_of_one_and_leave_the_process_as_it_was(tmp_path):
    dense = make_folder(tmp_path / "dense", "bert", num_hidden_layers=1)
    recipe = Recipe(sparsity=0.5, calibration={**TEXT, "samples": 32}, recover={})
    prune_checkpoint(dense, "alone", recipe)
    before = process_settings()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda output: prune_checkpoint(dense, output, recipe), ["a", "b"]))

    assert process_settings() == before
    results = {(tmp_path / name / "model.safetensors").read_bytes() for name in ("alone", "a", "b")}
    assert len(results) == 1


def test_torch_convolutions_are_exact_while_a_model_is_pruned():
    before = process_settings()
    with full_precision():
        assert torch.backends.cudnn.conv.fp32_precision != "tf32"
    assert process_settings() == before
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.slow
def test_the_modes_that_the_caller_has_put_torch_in_change_nothing(tmp_path):
    dense = make_folder(tmp_path / "dense", "bert", num_hidden_layers=1)
    recipe = Recipe(shrink=0.5, calibration={**TEXT, "samples": 32}, recover={})
    prune_checkpoint(dense, "plain", recipe)
    with torch.inference_mode(), torch.autocast("cpu"):
        prune_checkpoint(dense, "modes", recipe)
        assert torch.is_inference_mode_enabled()
    plain, modes = (tmp_path / name / "model.safetensors" for name in ("plain", "modes"))
    assert plain.read_bytes() == modes.read_bytes()


@pytest.mark.slow
def test_packed_sequences_have_the_perplexity_that_they_have_alone(tmp_path):
    dense = make_folder(tmp_path / "dense", "llama")
    alone = np.random.default_rng(0).integers(4, 30, (12, 8))
    positions, tokens = np.tile(np.arange(8), (4, 3)), alone.reshape(4, 24)
    labels = np.where(positions, tokens, -100)

    found = compare(
        dense, dense, {"input_ids": tokens, "position_ids": positions, "labels": labels}
    )

    loss = stock_module(dense)(torch.tensor(alone), labels=torch.tensor(alone)).loss.item()
    assert found.dense == pytest.approx(np.exp(loss), rel=1e-4)


def test_attention_that_depends_on_the_earlier_inputs_is_refused(tmp_path):
    dense = make_folder(
        tmp_path / "dense", "bert", architecture="BigBirdForSequenceClassification", sep_token_id=3
    )
    with pytest.raises(PrunerError, match="original_full"):
        compare(dense, dense, "text.txt")
