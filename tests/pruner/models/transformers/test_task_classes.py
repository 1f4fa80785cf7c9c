"""Each sample's output in a batch, against its output alone in stock transformers."""

import copy
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers

from pruner.data import load_samples
from pruner.errors import PrunerError
from tests.pruner.models.transformers.folders import (
    IMAGE_SIZE,
    VOCABULARY,
    batch_for,
    open_folder,
    randomise,
    sentences,
    stock_module,
)
from tests.pruner.models.transformers.task_classes import CASES

BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 0}
BART |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "max_position_embeddings": 32}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
XLNET = {"n_layer": 1, "n_head": 4, "d_inner": 8}
CONVOLUTIONS = {"conv_dim": (8,), "conv_kernel": (10,), "conv_stride": (5,)}
AUDIO = {**CONVOLUTIONS, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
WHISPER = {**BART, "num_mel_bins": 4, "max_source_positions": 8, "bos_token_id": 2}
DETR = {"hidden_sizes": (8,), "num_detection_tokens": 3, "image_size": (16, 16)}

TEXT_MODELS = [
    # The kind whose settings are used, the class, further settings, and the main output.
    ("bert", "BertForSequenceClassification", {}, "logits"),
    ("bert", "BertForTokenClassification", {}, "logits"),
    ("encoder", "BertForQuestionAnswering", {}, "start_logits"),
    ("encoder", "BertForMaskedLM", {}, "logits"),
    ("encoder", "BertForNextSentencePrediction", {}, "logits"),
    ("encoder", "BertForPreTraining", {}, "prediction_logits"),
    ("encoder", "LayoutLMForQuestionAnswering", {}, "start_logits"),
    ("encoder", "ElectraForPreTraining", {}, "logits"),
    ("gpt2", "GPT2LMHeadModel", {}, "logits"),
    ("t5", "T5ForConditionalGeneration", {}, "logits"),
    ("t5", "MBartForConditionalGeneration", BART, "logits"),
    ("t5", "BartForSequenceClassification", BART, "logits"),
    # These find the end of a sample by the config's padding token. The tokenizer pads with 3.
    ("llama", "LlamaForSequenceClassification", {"pad_token_id": 0}, "logits"),
    ("gpt2", "GPT2ForSequenceClassification", {}, "logits"),
    # In these, padding changes the outputs of the other tokens.
    ("bert", "FNetForSequenceClassification", {}, "logits"),
    ("bert", "ConvBertForTokenClassification", {"embedding_size": 16}, "logits"),
    ("t5", "XLNetForSequenceClassification", XLNET, "logits"),
]
OTHER_MODELS = [
    ("encoder", "BertForMultipleChoice", {}, "logits"),
    ("vit", "ViTForImageClassification", {}, "logits"),
    ("vit", "ViTForMaskedImageModeling", {"encoder_stride": 4}, "reconstruction"),
    ("vit", "YolosForObjectDetection", DETR, "logits"),
    ("vit", "GLPNForDepthEstimation", None, "predicted_depth"),
    ("vit", "SegformerForSemanticSegmentation", None, "logits"),
    ("vit", "VideoMAEForVideoClassification", {"num_frames": 2}, "logits"),
    ("encoder", "Wav2Vec2ForCTC", AUDIO, "logits"),
    ("encoder", "Wav2Vec2ForSequenceClassification", AUDIO, "logits"),
    ("encoder", "Wav2Vec2ForAudioFrameClassification", AUDIO, "logits"),
    ("encoder", "Wav2Vec2ForXVector", {**AUDIO, "tdnn_dim": (4,) * 5}, "logits"),
    ("t5", "WhisperForConditionalGeneration", WHISPER, "logits"),
]
STAGES = {"hidden_sizes": (8, 8), "depths": (1, 1), "num_attention_heads": (1, 1)}
STAGES |= {"num_encoder_blocks": 2, "decoder_hidden_size": 8, "sr_ratios": (1, 1)}


def by_class(models):
    return pytest.mark.parametrize(
        ("kind", "architecture", "settings", "output"), models, ids=[row[1] for row in models]
    )


def assert_equals_alone(found, module, batch, output):
    for row, actual in enumerate(found):
        real = batch["attention_mask"][row] > 0 if "attention_mask" in batch else None
        sample = {
            name: torch.tensor(x[row] if real is None else x[row, real])[None]
            for name, x in batch.items()
        }
        if module.can_generate() and module.config.is_encoder_decoder and "input_ids" in sample:
            sample["labels"] = sample["input_ids"]
        [expected] = module.requires_grad_(False)(**sample)[output]
        has_tokens = real is not None and actual.shape != expected.shape
        np.testing.assert_allclose(actual[real] if has_tokens else actual, expected, atol=2e-5)


def test_every_task_class_of_the_library_has_a_case():
    tasks = {name for name in dir(transformers) if name.startswith("AutoModelFor")}
    assert tasks == {f"AutoModelFor{case.task}" for case in CASES}


def by_case(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda c: f"{c.task}-{c.architecture}")


def save_case(case, folder):
    """Save the case's model and its samples, and return the model as its users load it."""
    module_class = getattr(transformers, case.architecture)
    torch.manual_seed(0)
    module = module_class(module_class.config_class(**copy.deepcopy(case.settings)))
    randomise(module)
    module.save_pretrained(folder)
    np.savez(folder / "samples.npz", **case.samples)
    stock = getattr(transformers, f"AutoModelFor{case.task}").from_pretrained(folder)
    assert type(stock) is module_class
    return stock.requires_grad_(False)


def our_outputs(folder):
    model = open_folder(folder)
    with closing(load_samples(folder / "samples.npz", model, purpose="evaluation")) as samples:
        [batch] = samples.inputs
    return model.run(batch)


def stock_output_alone(module, case, row):
    """Return one sample's main output, in the form in which we give it."""
    sample = {name: torch.tensor(x[row : row + 1]) for name, x in case.samples.items()}
    if (mask := sample.get("attention_mask")) is not None and mask.ndim == 2:
        sample = {
            n: x[mask > 0][None] if x.shape[:2] == mask.shape else x for n, x in sample.items()
        }
    output = module(**sample)[case.output]
    if case.task == "TextEncoding":
        return output.mean(1)
    if case.task == "DocumentQuestionAnswering":  # No answer lies in the patches after the text.
        return output[:, : sample["input_ids"].shape[1]]
    return output


@pytest.mark.slow
@by_case([case for case in CASES if not case.refusal])
def test_a_sample_gives_in_a_batch_what_it_gives_alone(tmp_path, case):
    module, found = save_case(case, tmp_path), our_outputs(tmp_path)[0]
    if case.task == "ZeroShotImageClassification":  # Each image is scored against every text.
        found = np.diagonal(found)[:, None]
    for row, actual in enumerate(np.split(found, 3)):  # MusicGen has a row for each codebook.
        expected = stock_output_alone(module, case, row).numpy()
        if "attention_mask" in case.samples and actual.shape[1] == 8:
            actual = actual[:, case.samples["attention_mask"][row] > 0]
        if case.task == "TableQuestionAnswering":  # A cell that is ruled out is near -10,000.
            actual, expected = np.maximum(actual, -1000), np.maximum(expected, -1000)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-5, strict=True)


@pytest.mark.slow
@by_case([case for case in CASES if case.refusal])
def test_a_model_that_cannot_be_measured_says_why(tmp_path, case):
    save_case(case, tmp_path)
    with pytest.raises(PrunerError, match=case.refusal):
        our_outputs(tmp_path)


@pytest.mark.slow
@by_case([case for case in CASES if case.task.startswith(("Document", "ImageMatting", "Pose"))])
def test_random_images_have_the_shape_that_the_config_states(tmp_path, case):
    save_case(case, tmp_path)
    model = open_folder(tmp_path)
    assert len(model.run(model.random_inputs())[0]) == 2


@by_case([case for case in CASES if case.task == "AudioTokenization"])
def test_a_model_without_hidden_states_can_teach_by_its_outputs(tmp_path, case):
    save_case(case, tmp_path)
    outputs, states = open_folder(tmp_path).activations(case.samples)
    np.testing.assert_allclose(outputs[0], our_outputs(tmp_path)[0], atol=0.05)  # In bfloat16.
    assert not states


@pytest.mark.slow
@by_class(TEXT_MODELS)
def test_padding_changes_no_sample(folder_of, tmp_path, kind, architecture, settings, output):
    folder = folder_of(kind, architecture, **settings)
    model, module = open_folder(folder), stock_module(folder)
    texts = [f"{text} [SEP]" if kind in ("gpt2", "llama") else text for text in sentences(4)]
    for side in ("left", "right"):
        tokenizer = model.input_spec.tokenizer
        batch = dict(tokenizer(texts, padding=True, padding_side=side, return_tensors="np"))
        assert_equals_alone(model.run(batch)[0], module, batch, output)

    # Calibration, recovery and an export call the module on our batches as they are.
    (tmp_path / "texts.jsonl").write_text("\n".join(f'{{"text": "{text}"}}' for text in texts))
    with closing(load_samples(tmp_path / "texts.jsonl", model, purpose="calibration")) as samples:
        for batch in samples.inputs:
            assert_equals_alone(model.run_batch(batch)[0], module, batch, output)
    assert model.input_spec.ignores_padding != architecture.startswith(("FNet", "Conv", "XLNet"))


@pytest.mark.slow
@by_class(OTHER_MODELS)
def test_a_model_of_arrays_gives_its_main_output(folder_of, kind, architecture, settings, output):
    folder = folder_of(kind, architecture, **(STAGES if settings is None else settings))
    model = open_folder(folder)
    batch = model.random_inputs()
    assert_equals_alone(model.run(batch)[0], stock_module(folder), batch, output)


TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
TOWERS = {
    "text_config": {**TOWER, "vocab_size": VOCABULARY, "num_key_value_heads": 1},
    "vision_config": {**TOWER, "image_size": 8, "patch_size": 4},
}
SERIES = {"context_length": 8, "prediction_length": 2, "d_model": 8, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("architecture", "settings", "output"),
    [
        ("CLIPModel", TOWERS, "logits_per_image"),
        ("LlavaForConditionalGeneration", TOWERS, "logits"),
        ("PatchTSTForPrediction", SERIES, "prediction_outputs"),
    ],
)
def test_a_model_of_other_media_gives_its_main_output(tmp_path, architecture, settings, output):
    module_class = getattr(transformers, architecture)
    module_class(module_class.config_class(**copy.deepcopy(settings))).save_pretrained(tmp_path)
    model = open_folder(tmp_path)
    series = {"past_values": np.random.default_rng(0).random((2, 8, 1), np.float32)}
    batch = series if settings is SERIES else model.random_inputs()
    module = stock_module(tmp_path).requires_grad_(False)
    expected = module(**{name: torch.tensor(x) for name, x in batch.items()})[output]
    np.testing.assert_allclose(model.run(batch)[0], expected, atol=2e-5)


def test_inputs_are_those_of_the_signature(folder_of, tmp_path):
    folder = folder_of("bert", "MarkupLMForSequenceClassification", max_depth=3)
    model, random = open_folder(folder), np.random.default_rng(0)
    arrays = {"input_ids": random.integers(4, VOCABULARY, (2, 5))}
    arrays["xpath_tags_seq"] = random.integers(0, 200, (2, 5, 3))
    np.savez(tmp_path / "samples.npz", **arrays, labels=[0, 1])
    with closing(load_samples(tmp_path / "samples.npz", model, purpose="evaluation")) as samples:
        [batch] = samples.inputs
    assert_equals_alone(model.run(batch)[0], stock_module(folder), arrays, "logits")


def test_a_boolean_input_stays_boolean(folder_of):
    folder = folder_of("vit", "ViTForMaskedImageModeling", encoder_stride=4)
    model = open_folder(folder)
    batch = batch_for(model) | {"bool_masked_pos": np.eye(3, (IMAGE_SIZE // 4) ** 2, dtype=bool)}
    assert_equals_alone(model.run(batch)[0], stock_module(folder), batch, "reconstruction")
