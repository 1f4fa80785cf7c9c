"""Hugging Face models give .onnx files that agree with the stock library."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import pruner
from pruner import PrunerError, PruningWarning
from pruner.inference.runtimes import ONNX
from tests.pruner.inference.onnx.files import FILE, assert_close, ops_that_run, run_file, session
from tests.pruner.models.transformers.folders import (
    batch_for,
    make_folder,
    make_sentence_folder,
    open_folder,
    sentences,
    stock_module,
)

pytestmark = pytest.mark.usefixtures("exporting")


def stock_outputs(folder, batch):
    with torch.no_grad():
        return stock_module(folder)(**{name: torch.tensor(x) for name, x in batch.items()})


def assert_logits_match(folder, tolerance=1e-4):
    model = open_folder(folder)
    for rows in (1, 5):
        batch = batch_for(model, rows, seed=rows)
        found, expected = run_file(**batch)[0], stock_outputs(folder, batch).logits.numpy()
        real = batch["attention_mask"] == 1 if found.ndim == 3 else ...
        assert_close(found[real], expected[real], tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["distilbert", "vit"])
def test_int8_needs_no_samples_and_leaves_no_float_product_with_a_weight(kind):
    folder = make_folder("model", kind)
    report = pruner.export_onnx(folder, FILE, int8=True)
    assert (report.int8_share, report.outputs) == (1, ("logits",))
    ops = ops_that_run()
    assert ops["MatMul"] + ops["FusedMatMul"] + ops["Gemm"] == 4  # Two in each layer's attention.
    assert ops["SkipLayerNormalization"] == 0  # It is slower than a sum and a norm.
    assert_logits_match(folder, 0.1)


@pytest.mark.slow
def test_a_convolutional_model_takes_its_ranges_from_samples():
    folder = make_folder("model", "resnet")
    with pytest.raises(PrunerError, match="convolutions takes the ranges"):
        pruner.export_onnx(folder, FILE, int8=True)
    pruner.export_onnx(folder, FILE, int8=True, samples=batch_for(open_folder(folder), 32))
    assert ops_that_run()["Conv"] == 0
    assert_logits_match(folder, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_the_file_takes_all_that_the_tokenizer_gives_for_pairs(kind):
    folder = make_folder("model", kind)
    names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, model_input_names=names)
    tokenizer.save_pretrained(folder)
    pruner.export_onnx(folder, FILE)
    assert [entry.name for entry in session().get_inputs()] == names
    batch = dict(tokenizer(sentences(3), sentences(3, 1), padding=True, return_tensors="np"))
    assert_close(run_file(**batch)[0], stock_outputs(folder, batch).logits.numpy())


def test_a_sentence_model_gives_its_embedding():
    folder = make_sentence_folder("model")
    pruner.export_onnx(folder, FILE, samples=sentences(6))
    batch = batch_for(open_folder(folder), 4)
    tokens = stock_outputs(folder, batch).last_hidden_state.numpy()
    sums = (tokens * batch["attention_mask"][..., None]).sum(axis=1)
    assert_close(run_file(**batch)[0], sums / np.linalg.norm(sums, axis=1, keepdims=True))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_language_model_exports_without_a_cache_and_says_so(kind):
    folder = make_folder("model", kind)
    with pytest.warns(PruningWarning, match="no key-value cache"):
        pruner.export_onnx(folder, FILE)
    assert_logits_match(folder)


def test_a_generator_with_an_encoder_and_any_tflite_are_refused():
    folder = make_folder("model", "t5")
    with pytest.raises(PrunerError, match="encoder and a decoder"):
        pruner.export_onnx(folder, FILE)
    with pytest.raises(PrunerError, match=r"ends in \.onnx"):
        pruner.export_litert(folder, "m.tflite")
    assert list(Path().iterdir()) == [folder]


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_layers_may_differ_in_their_heads_and_widths(quantize):
    model = open_folder(make_folder("model", "bert"))
    groups = [group for group in model.groups() if not group.obstacle]
    cut = model.cut({g: np.arange(g.width) > at % 3 for at, g in enumerate(groups)})
    ONNX.check(ONNX.export(cut, FILE, quantize, None), cut, None)
    batch = batch_for(model, 5)
    assert_close(run_file(**batch)[0], cut.run(batch)[0], 0.1 if quantize else 1e-4)
