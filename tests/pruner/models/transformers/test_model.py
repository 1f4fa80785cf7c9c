import importlib
import json
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import pruner.models.transformers
from pruner.errors import PrunerError, PruningWarning
from pruner.formats.safetensors.config import update_json
from pruner.formats.safetensors.model_folder import ModelFolder
from tests.pruner.models.transformers.folders import (
    POSITIONS,
    batch_for,
    open_folder,
    stock_module,
)


def stock_result(folder, batch, **more):
    with torch.no_grad():
        return stock_module(folder)(**{n: torch.tensor(v) for n, v in (batch | more).items()})


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def unpadded(batch):
    for index, length in enumerate(batch["attention_mask"].sum(1)):
        yield {name: values[index : index + 1, :length] for name, values in batch.items()}


@pytest.fixture
def edited(folder_of, tmp_path):
    def edit(kind, **changes):
        folder = shutil.copytree(folder_of(kind), tmp_path / kind)
        update_json(folder / "config.json", changes)
        return folder

    return edit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "architecture", "task", "output"),
    [
        ("bert", None, "logits", "logits"),
        ("encoder", "BertForMaskedLM", "logits", "logits"),
        ("gpt2", None, "language", "logits"),
        ("vit", None, "logits", "logits"),
        ("dinov2", None, "embedding", "pooler_output"),
        ("resnet", "ResNetModel", "embedding", "pooler_output"),
    ],
)
def test_outputs_are_those_of_the_stock_model(folder_of, kind, architecture, task, output):
    folder = folder_of(kind, architecture)
    model = open_folder(folder)
    batch = batch_for(model)
    [ours] = model.run(batch)
    assert model.task == task
    assert model.parameters == stock_module(folder).num_parameters()
    assert_close(ours, stock_result(folder, batch)[output].squeeze())


def test_an_encoder_decoder_is_forced_with_its_own_input(folder_of):
    model = open_folder(folder_of("t5"))
    batch = batch_for(model)
    expected = stock_result(folder_of("t5"), batch, labels=batch["input_ids"]).logits
    real = batch["attention_mask"] > 0
    assert model.task == "logits"
    assert_close(model.run(batch)[0][real], expected[real])


def test_a_bare_text_encoder_gives_the_mean_of_its_real_tokens(folder_of):
    folder = folder_of("encoder")
    model = open_folder(folder)
    batch = batch_for(model)
    expected = [stock_result(folder, one)[0][0].mean(0) for one in unpadded(batch)]
    assert model.task == "embedding"
    assert_close(model.run(batch)[0], np.stack(expected))


def test_a_score_is_not_taken_for_logits(folder_of):
    folder = folder_of("encoder", "BertForSequenceClassification", num_labels=1)
    assert open_folder(folder).task == "scores"


def test_the_input_spec_holds_what_the_folder_has(folder_of):
    text, images = (open_folder(folder_of(kind)).input_spec for kind in ("gpt2", "vit"))
    tokens = text.tokenizer(["good", "a good film"], padding=True)
    assert tokens["attention_mask"] == [[1, 0, 0], [1, 1, 1]]
    assert (text.names, text.most_tokens) == ({"input_ids": "input_ids"}, POSITIONS)
    assert "attention_mask" in text.optional_names
    assert text.image_processor is images.tokenizer is None
    pixels = images.image_processor([Image.new("RGB", (40, 30))], return_tensors="np")
    assert pixels["pixel_values"].shape == (1, 3, 16, 16)
    assert images.label_names == ("negative", "neutral", "positive")


def test_a_model_runs_on_arrays_without_its_tokenizer(edited):
    folder = edited("bert")
    (folder / "tokenizer.json").write_text("{")
    with pytest.warns(PruningWarning, match="tokenizer .* cannot be loaded"):
        assert open_folder(folder).input_spec.tokenizer is None
    for path in folder.glob("tokenizer*"):
        path.unlink()
    model = open_folder(folder)
    assert model.input_spec.tokenizer is None
    assert model.run({"input_ids": np.ones((2, 5), np.int32)})[0].shape == (2, 3)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("vit", {}),  # Renamed on loading.
        ("gpt2", {"dtype": torch.bfloat16}),  # Tied.
        ("llama", {"architecture": "MixtralForCausalLM", "num_local_experts": 2}),  # Fused.
    ],
)
def test_with_values_is_the_checkpoint_with_those_values(folder_of, tmp_path, kind, settings):
    folder = folder_of(kind, **settings)
    model, checkpoint = open_folder(folder), ModelFolder(folder)
    batch = batch_for(model)
    before = model.run(batch)[0]
    values = {i.name: -checkpoint.read(i.name) for i in checkpoint.tensors if i.is_matrix}
    assert {v.dtype.type for v in values.values()} <= {np.float32, ml_dtypes.bfloat16}
    checkpoint.write_copy(tmp_path / "copy", values, values.get)
    expected = stock_result(tmp_path / "copy", batch).logits
    assert_close(model.with_values(values).run(batch)[0], expected)
    np.testing.assert_array_equal(model.run(batch)[0], before)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU holds copies")
def test_with_values_copies_no_weight(folder_of):
    model, kernel = open_folder(folder_of("bert")), np.ones((3, 16), np.float32)
    old, new = (
        {parameter.data_ptr() for parameter in version.network.module.parameters()}
        for version in (model, model.with_values({"classifier.weight": kernel}))
    )
    assert new - old == {kernel.ctypes.data}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["BertForMaskedLM"]}, "lacks cls.* partly random"),
        ({"architectures": ["MyBert"]}, "MyBert.* does not have"),
        ({"architectures": ["pipeline"]}, "does not have"),
        ({"intermediate_size": 8}, r"has the shape \[40\], but config.json gives \[8\]"),
        ({"quantization_config": {"quant_method": "gptq"}}, "is quantised"),
        ({"model_type": "unheard-of"}, "cannot read the config"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "its own code"),
    ],
)
def test_a_folder_that_cannot_run_says_why(edited, changes, message):
    with pytest.raises(PrunerError, match=message):
        open_folder(edited("bert", **changes))


def test_code_that_a_config_names_is_not_run(edited):
    auto_map = dict.fromkeys(["AutoConfig", "AutoModelForSequenceClassification"], "mine.Mine")
    folder = edited("bert", auto_map=auto_map, attn_implementation="no-such-implementation")
    (folder / "mine.py").write_text("raise SystemExit")
    model = open_folder(folder)
    assert model.run(batch_for(model))[0].shape == (3, 3)


@pytest.mark.skipif(transformers.utils.is_timm_available(), reason="timm is installed")
def test_a_timm_folder_asks_for_timm(edited):
    folder = edited("resnet")
    config = {"architecture": "resnet18", "pretrained_cfg": {}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(PrunerError, match="pip install timm"):
        open_folder(folder)


def test_samples_that_do_not_fit_are_refused(folder_of):
    model = open_folder(folder_of("bert"))
    with pytest.raises(PrunerError, match="needs an input named input_ids"):
        model.run({"tokens": np.ones((1, 4), int)})
    with pytest.raises(PrunerError, match="cannot run on these samples"):
        model.run({"input_ids": np.ones((1, POSITIONS + 1), int)})


def test_transformers_prints_nothing_and_keeps_its_settings(edited, capfd):
    folder = edited("bert", architectures=["BertModel"])  # It would report the unused head.
    capfd.readouterr()
    verbosity = transformers.logging.get_verbosity()
    model = open_folder(folder)
    model.run(batch_for(model))
    assert tuple(capfd.readouterr()) == ("", "")
    assert transformers.logging.get_verbosity() == verbosity


def test_without_the_extra_the_error_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(PrunerError, match=r"pip install '\.\[hf\]'"):
        importlib.reload(pruner.models.transformers)
