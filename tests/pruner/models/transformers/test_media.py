"""Models of sound and of images, with the arrays and the configs that they really come with."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from pruner import Recipe, compare, prune_checkpoint
from tests.pruner.models.transformers.folders import make_folder, stock_module

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::pruner.PruningWarning")]

RANDOM = np.random.default_rng(0)
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
WAV2VEC2 = {
    **SIZES,
    "conv_dim": (8, 8),
    "conv_stride": (5, 4),
    "conv_kernel": (10, 4),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "initializer_range": 0.2,
}
LENGTHS = RANDOM.integers(200, 500, 32)
MASK = (np.arange(900) < LENGTHS[:, None]).astype(int)
CLIPS = {"input_values": RANDOM.normal(size=MASK.shape).astype("f") * MASK, "attention_mask": MASK}


def saved(folder, architecture, **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    kind(kind.config_class(**settings)).save_pretrained(folder)
    return folder


def data_file(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return {"data": folder / "data.npz"}


def frames_alone(folder):
    """The class of each frame, from stock transformers on one clip at a time."""
    module, clips = stock_module(folder), torch.tensor(CLIPS["input_values"]).float()
    return [module(x[None, :n]).logits[0].argmax(-1) for x, n in zip(clips, LENGTHS, strict=True)]


def test_padded_clips_are_calibrated_and_scored_as_they_are_alone(tmp_path):
    dense = saved(
        tmp_path / "dense", "Wav2Vec2ForAudioFrameClassification", **WAV2VEC2, num_labels=5
    )
    data, pruned = data_file(tmp_path, **CLIPS), tmp_path / "pruned"

    report = prune_checkpoint(dense, pruned, Recipe(sparsity=0.5, calibration=data))

    kernel = "wav2vec2.encoder.layers.0.feed_forward.output_dense.weight"
    assert report[kernel].method == "reconstruct"
    before, after = frames_alone(dense), frames_alone(pruned)
    agreement = np.mean(np.concatenate(before) == np.concatenate(after))
    assert compare(dense, pruned, data["data"]).pruned == pytest.approx(agreement)
    labels = np.array([np.pad(y, (0, 44 - len(y))) for y in before])
    labelled = compare(dense, pruned, data_file(tmp_path, **CLIPS, labels=labels)["data"])
    assert (labelled.dense, labelled.pruned) == (1, pytest.approx(agreement))


def test_the_adapters_of_other_languages_still_load(tmp_path):
    settings = {**WAV2VEC2, "adapter_attn_dim": 16, "do_stable_layer_norm": True}
    dense = saved(tmp_path / "dense", "Wav2Vec2ForCTC", **settings)
    adapter = {name: x.detach() + 1 for name, x in stock_module(dense)._get_adapters().items()}
    save_file(adapter, dense / "adapter.fra.safetensors")

    prune_checkpoint(dense, tmp_path / "small", Recipe(shrink=0.5))

    small = transformers.Wav2Vec2ForCTC.from_pretrained(tmp_path / "small", target_lang="fra")
    assert small.config.intermediate_size == 16
    assert torch.equal(small.lm_head.bias, adapter["lm_head.bias"])


def test_whisper_is_fed_its_labels_as_in_training(tmp_path):
    sizes = {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 32)]
    }
    tokens = dict.fromkeys(
        ["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1
    )
    settings = {"vocab_size": 20, "d_model": 16, "num_mel_bins": 8, "max_source_positions": 10}
    folder = saved(
        tmp_path / "dense", "WhisperForConditionalGeneration", **sizes, **tokens, **settings
    )
    labels = np.where(
        np.arange(6) < RANDOM.integers(2, 7, (8, 1)), RANDOM.integers(2, 20, (8, 6)), -100
    )
    arrays = {"input_features": RANDOM.normal(size=(8, 8, 20)).astype("f"), "labels": labels}

    found = compare(folder, folder, data_file(tmp_path, **arrays)["data"], metric="perplexity")

    loss = stock_module(folder)(**{name: torch.tensor(x) for name, x in arrays.items()}).loss
    assert found.dense == pytest.approx(loss.exp().item(), rel=1e-5)


def test_cuts_are_tried_on_the_samples_if_no_random_batch_fits(tmp_path):
    settings = {**SIZES, "patch_size": 8, "num_mel_bins": 16, "max_length": 32}
    dense = saved(tmp_path / "dense", "ASTForAudioClassification", **settings)
    data = data_file(tmp_path, input_values=RANDOM.normal(size=(32, 32, 16)).astype("f"))

    prune_checkpoint(dense, tmp_path / "small", Recipe(shrink=0.5, calibration=data))

    assert stock_module(tmp_path / "small").config.intermediate_size == 16


def test_a_grey_model_shrinks_without_data(tmp_path):
    dense = make_folder(tmp_path / "dense", "vit", num_channels=1, intermediate_size=32)
    options = {"size": {"height": 16, "width": 16}, "image_mean": [0.5], "image_std": [0.5]}
    processor = transformers.ViTImageProcessorPil(**options)
    processor.save_pretrained(dense)

    prune_checkpoint(dense, tmp_path / "small", Recipe(shrink=0.5))

    small = stock_module(tmp_path / "small")
    assert small.config.intermediate_size == 16
    assert small(**processor(Image.new("L", (9, 9)), return_tensors="pt")).logits.shape == (1, 3)


def test_a_ratio_for_each_stage_is_lowered(tmp_path):
    stages = {
        "depths": [1, 1],
        "sr_ratios": [2, 1],
        "hidden_sizes": [16, 32],
        "num_attention_heads": [1, 2],
        "mlp_ratios": [8, 4],
    }
    dense = saved(tmp_path / "dense", "SegformerModel", **stages, num_encoder_blocks=2)

    prune_checkpoint(dense, tmp_path / "small", Recipe(shrink=0.5))

    assert stock_module(tmp_path / "small").config.mlp_ratios == [4, 2]


def test_padded_multiple_choices_are_calibrated(tmp_path):
    dense = make_folder(tmp_path / "dense", "encoder", architecture="BertForMultipleChoice")
    mask = (np.arange(8) < RANDOM.integers(3, 9, (32, 3, 1))).astype(int)
    data = data_file(tmp_path, input_ids=RANDOM.integers(4, 20, mask.shape), attention_mask=mask)

    report = prune_checkpoint(dense, tmp_path / "pruned", Recipe(sparsity=0.5, calibration=data))

    assert report["bert.encoder.layer.0.output.dense.weight"].error is not None
