"""Whole runs that cut heads and drop layers of tiny Hugging Face models."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

from pruner import PrunerError, PruningWarning, Recipe, prune_checkpoint
from tests.pruner.models.transformers import folders
from tests.pruner.models.transformers.folders import make_folder, sentences, stock_module

pytestmark = pytest.mark.usefixtures("times_by_size")
TEXT = {"calibration": {"data": "text.txt"}}


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("\n".join(sentences(256)))


@pytest.mark.slow
def test_an_onnx_output_loses_heads_that_a_config_cannot_and_its_report_is_the_files(tmp_path):
    folder = make_folder(tmp_path / "dense", "bert", num_hidden_layers=3)
    texts = sentences(32, seed=1)
    (tmp_path / "other.txt").write_text("\n".join(texts))
    with pytest.raises(PrunerError, match=r"out of reach.*ends in \.onnx"):
        prune_checkpoint(folder, "small", Recipe(shrink="auto", goal={"speedup": 3}, **TEXT))

    evaluation = {"data": "other.txt", "metric": "error"}
    recipe = Recipe(shrink=0.5, drop_layers=1, evaluation=evaluation, **TEXT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pruner.evaluation.timing.time_in_turns", lambda *_: [2, 1])
        report = prune_checkpoint(folder, "small.onnx", recipe)

    assert sorted(group.kept for group in report.groups) == [2, 2, 24, 24]
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True)
    session = onnxruntime.InferenceSession("small.onnx")
    feed = {entry.name: np.int64(tokens[entry.name]) for entry in session.get_inputs()}
    expected = stock_module(folder)(**{k: torch.tensor(v) for k, v in feed.items()}).logits.detach()
    error = np.linalg.norm(session.run(None, feed)[0] - expected.numpy()) / expected.norm()
    assert report.comparison.drop == pytest.approx(float(error), rel=1e-2)


@pytest.mark.slow
def test_a_decoder_that_drops_a_layer_and_recovers_generates_in_stock_transformers(tmp_path):
    folder = make_folder(tmp_path / "dense", "qwen3", num_hidden_layers=3)
    calibration = {"data": "text.txt", "length": 16, "samples": 32}
    recipe = Recipe(drop_layers=1, shrink=0.2, calibration=calibration, recover=True)

    report = prune_checkpoint(folder, "small", recipe)

    assert len(report.dropped_layers) == 1
    assert json.loads((tmp_path / "small/config.json").read_text())["num_hidden_layers"] == 2
    module, prompt = stock_module(tmp_path / "small"), torch.tensor([[5, 6, 7]])
    assert module.num_parameters() == report.weights - report.removed
    cached, plain = (
        module.generate(prompt, max_new_tokens=4, use_cache=use) for use in (True, False)
    )
    assert cached.tolist() == plain.tolist()


@pytest.mark.slow
def test_what_no_sample_reaches_is_left_whole_by_a_search_and_named_for_an_amount(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1}
    text = {**sizes, "vocab_size": folders.VOCABULARY, "num_attention_heads": 2, "head_dim": 8}
    config = transformers.Gemma3Config(
        text_config={**text, "num_key_value_heads": 1},
        vision_config={**sizes, "num_attention_heads": 2, "image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained("dense")
    folders.make_tokenizer(is_causal=True).save_pretrained("dense")
    data = {"calibration": {"data": "text.txt", "length": 16}}

    report = prune_checkpoint("dense", "a", Recipe(sparsity="auto", goal={"max_drop": 0.1}, **data))
    assert report.removed
    assert not any(row.removed for row in report.tensors if "vision" in row.name)

    with pytest.warns(PruningWarning, match=r"no sample reaches \S*vision.* not measured"):
        prune_checkpoint("dense", "b", Recipe(sparsity=0.5, **data))


@pytest.mark.slow
def test_too_few_tokens_for_the_widest_layer_are_named(tmp_path):
    folder = make_folder(tmp_path / "dense", "bert", intermediate_size=256)
    recipe = Recipe(shrink=0.5, calibration={"data": "text.txt", "samples": 32})
    with pytest.warns(PruningWarning, match=r"only \d+ tokens to fit on, few for layers of 256"):
        prune_checkpoint(folder, "small", recipe)


@pytest.mark.slow
def test_whispers_alignment_heads_follow_their_layers():
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_mel_bins": 8}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = transformers.WhisperConfig(encoder_layers=1, decoder_layers=3, **sizes, **heads)
    config.max_source_positions = 20
    module = transformers.WhisperForConditionalGeneration(config)
    module.generation_config.alignment_heads = [[0, 0], [1, 1], [2, 1]]
    module.generation_config._from_model_config = False
    module.save_pretrained("dense")

    with pytest.warns(PruningWarning, match="alignment heads"):
        prune_checkpoint("dense", "out", Recipe(drop_layers=["model.decoder.layers.1"]))

    assert transformers.GenerationConfig.from_pretrained("out").alignment_heads == [[0, 0], [1, 1]]
