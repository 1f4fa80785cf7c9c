"""A tiny model and a few samples for each `AutoModelFor...` class of transformers."""

from typing import Any, NamedTuple

import numpy as np


class Case(NamedTuple):
    task: str
    """The name of the auto class, without "AutoModelFor"."""
    architecture: str
    settings: dict[str, Any]
    samples: dict[str, Any]
    """Arrays by the names of the model's arguments."""
    output: str = "logits"
    """The name of the main output."""
    refusal: str | None = None
    """A pattern for the message, if the model is refused."""


_random = np.random.default_rng(0)


def _floats(*shape):
    return _random.standard_normal((3, *shape), np.float32)


def _integers(end, *shape):
    return _random.integers(end, size=(3, *shape))


def _padded(tokens):
    """End the samples after 8, 5 and 3 tokens, each with the end token as its last."""
    lengths = np.array([[8], [5], [3]])
    mask = np.arange(8) < lengths
    tokens = np.where(np.arange(8) == lengths - 1, END, tokens)
    return {"input_ids": tokens * mask, "attention_mask": mask.astype(int)}


END, PLACEHOLDER = 31, 30
TEXT = _padded(4 + _integers(20, 8))
CHOICES = {name: np.stack([x, x[::-1]], axis=1) for name, x in TEXT.items()}
IMAGES = {"pixel_values": _floats(3, 16, 16)}
LARGE_IMAGES = {"pixel_values": _floats(3, 32, 32)}
SOUNDS = {"input_values": _floats(400)}
ANSWERS = {"decoder_input_ids": 4 + _integers(20, 4)}
SPEECH = {"input_features": _floats(16, 8), **ANSWERS}
SPECTROGRAMS = {"decoder_input_values": _floats(6, 4)}
IMAGE_PAIRS = {"pixel_values": _floats(2, 3, 32, 32)}
POINTS = {"input_points": _integers(16, 1, 2, 2).astype(np.float32)}
POINTS |= {"input_labels": np.tile([0, 1], (3, 1, 1))}
BOXES = {"bbox": np.sort(_integers(1000, 8, 4))}
# A question of two tokens, and then a table. Each token has its segment, column and row.
TABLE = np.pad([[0, 0, 0]] * 2 + [[1, 1 + n % 2, 1 + n // 2] for n in range(6)], [(0, 0), (0, 4)])
CELLS = {"token_type_ids": TABLE * TEXT["attention_mask"][..., None]}
PROMPTS = TEXT | {"input_ids": np.where(np.arange(8) == 1, PLACEHOLDER, TEXT["input_ids"])}

LAYER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
LAYER |= {"num_attention_heads": 2}
WORDS = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": END}
BERT = LAYER | WORDS
LLAMA = BERT | {"num_key_value_heads": 2}
VIT = LAYER | {"image_size": 16, "patch_size": 4}
VITMAE = VIT | {f"decoder_{key}": value for key, value in LAYER.items()}
TOWERS = {"text_config": BERT, "vision_config": VIT, "projection_dim": 16}
LLAVA = {"text_config": LLAMA, "vision_config": VIT | {"patch_size": 16}}
LLAVA |= {"image_token_index": PLACEHOLDER, "vision_feature_layer": -1}
STACKS = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
STACKS |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
STACKS |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
BART = STACKS | WORDS | {"decoder_start_token_id": 2}
WHISPER = BART | {"num_mel_bins": 16, "max_source_positions": 4}
WAV2VEC2 = BERT | {"conv_dim": [8], "conv_kernel": [10], "conv_stride": [5]}
WAV2VEC2 |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
PARAKEET = {"vocab_size": 32, "blank_token_id": END, "decoder_hidden_size": 8}
PARAKEET |= {"encoder_config": LAYER | {"num_mel_bins": 8, "subsampling_conv_channels": 4}}
STAGES = {"hidden_sizes": [8, 8], "depths": [1, 1], "num_attention_heads": [1, 1]}
STAGES |= {"num_encoder_blocks": 2, "decoder_hidden_size": 8, "sr_ratios": [1, 1]}
RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
RESNET |= {"out_indices": [1, 2, 3, 4]}
DETR = STACKS | {"backbone_config": RESNET, "num_queries": 3, "d_model": 128}
DETR |= {"encoder_attention_heads": 8}
MASKFORMER = {"backbone_config": RESNET, "fpn_feature_size": 32, "mask_feature_size": 32}
MASKFORMER |= {"decoder_config": DETR | {"model_type": "detr", "d_model": 32}}
EOMT = VIT | {"num_blocks": 1, "num_queries": 3, "num_upscale_blocks": 1}
HEAD = {"upsample_out_channels": [8], "conv_out_channels": [8]}
SAPIENS = VIT | {"num_key_value_attention_heads": 2, "head_config": HEAD, "num_labels": 3}
VITPOSE = {"model_type": "vitpose_backbone", **LAYER, "out_indices": [1]}
VITPOSE |= {"image_size": [16, 16], "patch_size": [8, 8]}
VITMATTE = {"backbone_config": {"model_type": "vitdet", **VIT, "out_indices": [1]}}
VITMATTE["backbone_config"] |= {"num_channels": 4, "pretrain_image_size": 16}
VITMATTE |= {"hidden_size": 16, "convstream_hidden_sizes": [8], "fusion_hidden_sizes": [8, 8]}
SWIN2SR = {"image_size": 16, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 4}
SUPERPOINT = {"encoder_hidden_sizes": [8] * 4, "decoder_hidden_size": 8}
SUPERPOINT |= {"descriptor_decoder_dim": 16, "model_type": "superpoint"}
SUPERGLUE = {"keypoint_detector_config": SUPERPOINT, "hidden_size": 16, "sinkhorn_iterations": 3}
SUPERGLUE |= {"keypoint_encoder_sizes": [8], "gnn_layers_types": ["self", "cross"]}
SAM = {
    "vision_config": VIT | {"output_channels": 16, "num_pos_feats": 8, "mlp_dim": 24},
    "prompt_encoder_config": {"hidden_size": 16, "image_size": 16, "patch_size": 4},
    "mask_decoder_config": LAYER | {"mlp_dim": 24, "iou_head_hidden_dim": 8},
}
LCNET = {"model_type": "pp_lcnet", "block_configs": [[[3, 16, 16, 2, False]]] * 5}
SLANET = {"backbone_config": LCNET | {"out_indices": [2, 3, 4, 5]}, "max_text_length": 4}
SLANET |= {"post_conv_out_channels": 8, "hidden_size": 8}
LCNET_V4 = {"model_type": "pp_lcnet_v4", "block_configs": [[[3, 8, 8, 1, False]]] * 4}
OCR = {
    "backbone_config": LCNET_V4 | {"stem_channels": [3, 8, 8]},
    "hidden_size": 8,
    "head_out_channels": 8,
}
LAYOUTLMV3 = BERT | {"hidden_size": 24, "coordinate_size": 4, "shape_size": 4}
LAYOUTLMV3 |= {"input_size": 16, "patch_size": 8}
DAC = {"encoder_hidden_size": 4, "decoder_hidden_size": 8, "downsampling_ratios": [2, 2]}
DAC |= {"n_codebooks": 2, "codebook_size": 8}
TIMESFM = LAYER | {"intermediate_size": 16, "head_dim": 8, "patch_length": 4}
TIMESFM |= {"context_length": 16, "horizon_length": 4}
FASTSPEECH = {"hidden_size": 8, "num_mel_bins": 4, "speech_decoder_postnet_units": 8}
FASTSPEECH |= {f"{part}_layers": 1 for part in ("encoder", "decoder", "pitch_predictor")}
FASTSPEECH |= {f"{part}_linear_units": 8 for part in ("encoder", "decoder")}
FASTSPEECH |= {f"{part}_predictor_channels": 8 for part in ("duration", "energy", "pitch")}
SPEECHT5 = BART | {"hidden_size": 16, "num_mel_bins": 4, "speech_decoder_prenet_units": 8}
SPEECHT5 |= {"speech_decoder_postnet_units": 8}
VITS = BERT | {"ffn_dim": 8, "flow_size": 8, "spectrogram_bins": 8, "upsample_initial_channel": 16}
VITS |= {"prior_encoder_num_flows": 1, "posterior_encoder_num_wavenet_layers": 1}
VITS |= {"upsample_rates": [2], "upsample_kernel_sizes": [4], "duration_predictor_num_flows": 2}
CODEC = {"model_type": "encodec", "hidden_size": 8, "num_filters": 2, "codebook_size": 32}
CODEC |= {"upsampling_ratios": [2], "target_bandwidths": [120.0], "num_lstm_layers": 1}
BARK_PART = {"num_layers": 1, "num_heads": 2, "hidden_size": 8, "block_size": 8}
BARK = {f"{part}_config": BARK_PART for part in ("semantic", "coarse_acoustics", "fine_acoustics")}
BARK |= {"codec_config": CODEC}
T5 = {"model_type": "t5", "d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1, "vocab_size": 32}
MUSICGEN = {"text_encoder": T5, "audio_encoder": CODEC}
MUSICGEN |= {"decoder": BERT | {"ffn_dim": 8, "num_codebooks": 2}}
JEV = {"hidden_size": 16, "text_config": LLAMA | {"model_type": "llama"}}

CASES = [
    # Text
    Case("CausalLM", "LlamaForCausalLM", LLAMA, TEXT),
    Case("MaskedLM", "BertForMaskedLM", BERT, TEXT),
    Case("MultipleChoice", "BertForMultipleChoice", BERT, CHOICES),
    Case("NextSentencePrediction", "BertForNextSentencePrediction", BERT, TEXT),
    Case("PreTraining", "BertForPreTraining", BERT, TEXT, "prediction_logits"),
    Case("QuestionAnswering", "BertForQuestionAnswering", BERT, TEXT, "start_logits"),
    Case("Seq2SeqLM", "BartForConditionalGeneration", BART, TEXT | ANSWERS),
    Case("SequenceClassification", "BertForSequenceClassification", BERT, TEXT),
    Case(
        "TableQuestionAnswering",
        "TapasForQuestionAnswering",
        BERT | {"num_aggregation_labels": 4},
        TEXT | CELLS,
    ),
    Case("TextEncoding", "BertModel", BERT, TEXT, "last_hidden_state"),
    Case("TokenClassification", "BertForTokenClassification", BERT, TEXT),
    Case("Decision", "JevForDecision", JEV, TEXT, refusal="one prompt at a time"),
    # Images
    Case("DepthEstimation", "GLPNForDepthEstimation", STAGES, LARGE_IMAGES, "predicted_depth"),
    Case("ImageClassification", "ViTForImageClassification", VIT, IMAGES),
    Case(
        "ImageMatting",
        "VitMatteForImageMatting",
        VITMATTE,
        {"pixel_values": _floats(4, 16, 16)},
        "alphas",
    ),
    Case("ImageSegmentation", "DetrForSegmentation", DETR, LARGE_IMAGES),
    Case("ImageToImage", "Swin2SRForImageSuperResolution", SWIN2SR, IMAGES, "reconstruction"),
    Case(
        "InstanceSegmentation",
        "MaskFormerForInstanceSegmentation",
        MASKFORMER,
        {"pixel_values": _floats(3, 64, 64)},
        "class_queries_logits",
    ),
    Case(
        "KeypointDetection",
        "SuperPointForKeypointDetection",
        SUPERPOINT,
        IMAGES,
        refusal="how many keypoints",
    ),
    Case(
        "KeypointMatching",
        "SuperGlueForKeypointMatching",
        SUPERGLUE,
        IMAGE_PAIRS,
        refusal="how many keypoints",
    ),
    Case("MaskGeneration", "SamModel", SAM, IMAGES | POINTS, "iou_scores"),
    Case(
        "MaskedImageModeling",
        "ViTForMaskedImageModeling",
        VIT | {"encoder_stride": 4},
        IMAGES,
        "reconstruction",
    ),
    Case("NormalEstimation", "Sapiens2ForNormalEstimation", SAPIENS, IMAGES, "normals"),
    Case("ObjectDetection", "DetrForObjectDetection", DETR, LARGE_IMAGES),
    Case("PointmapEstimation", "Sapiens2ForPointmapEstimation", SAPIENS, IMAGES, "pointmaps"),
    Case(
        "PoseEstimation",
        "VitPoseForPoseEstimation",
        {"backbone_config": VITPOSE},
        IMAGES,
        "heatmaps",
    ),
    Case("SemanticSegmentation", "SegformerForSemanticSegmentation", STAGES, IMAGES),
    Case(
        "TableRecognition", "SLANetForTableRecognition", SLANET, LARGE_IMAGES, "last_hidden_state"
    ),
    Case(
        "TextRecognition",
        "PPOCRV6TinyRecForTextRecognition",
        OCR,
        {"pixel_values": _floats(3, 12, 32)},
        "last_hidden_state",
    ),
    Case(
        "UniversalSegmentation",
        "EomtForUniversalSegmentation",
        EOMT,
        IMAGES,
        "class_queries_logits",
    ),
    Case(
        "VideoClassification",
        "VideoMAEForVideoClassification",
        VIT | {"num_frames": 2},
        {"pixel_values": _floats(2, 3, 16, 16)},
    ),
    Case("PreTraining", "ViTMAEForPreTraining", VITMAE, IMAGES, refusal="draws random numbers"),
    Case("PreTraining", "ViTMAEForPreTraining", VITMAE, IMAGES | {"noise": _floats(16)}),
    # Text with images
    Case(
        "DocumentQuestionAnswering",
        "LayoutLMForQuestionAnswering",
        BERT,
        TEXT | BOXES,
        "start_logits",
    ),
    Case(
        "DocumentQuestionAnswering",
        "LayoutLMv3ForQuestionAnswering",
        LAYOUTLMV3,
        TEXT | BOXES | IMAGES,
        "start_logits",
    ),
    Case("ImageTextToText", "LlavaForConditionalGeneration", LLAVA, PROMPTS | IMAGES),
    Case("MultimodalLM", "LlavaForConditionalGeneration", LLAVA, TEXT),
    Case("VisualQuestionAnswering", "ViltForQuestionAnswering", BERT | VIT, TEXT | IMAGES),
    Case(
        "VisualQuestionAnswering",
        "BlipForQuestionAnswering",
        TOWERS,
        TEXT | IMAGES | ANSWERS,
        refusal="no logits",
    ),
    Case("ZeroShotImageClassification", "CLIPModel", TOWERS, TEXT | IMAGES, "logits_per_image"),
    Case("ZeroShotObjectDetection", "OwlViTForObjectDetection", TOWERS, TEXT | IMAGES),
    # Sound and other series
    Case("AudioClassification", "Wav2Vec2ForSequenceClassification", WAV2VEC2, SOUNDS),
    Case("AudioFrameClassification", "Wav2Vec2ForAudioFrameClassification", WAV2VEC2, SOUNDS),
    Case("AudioTokenization", "DacModel", DAC, {"input_values": _floats(1, 64)}, "audio_values"),
    Case("AudioXVector", "Wav2Vec2ForXVector", WAV2VEC2 | {"tdnn_dim": [4] * 5}, SOUNDS),
    Case("CTC", "Wav2Vec2ForCTC", WAV2VEC2, SOUNDS),
    Case("RNNT", "ParakeetForRNNT", PARAKEET, SPEECH),
    Case("SpeechSeq2Seq", "WhisperForConditionalGeneration", WHISPER, SPEECH),
    Case("TDT", "ParakeetForTDT", PARAKEET, SPEECH),
    Case(
        "TimeSeriesPrediction",
        "TimesFmModelForPrediction",
        TIMESFM,
        {"past_values": _floats(16), "freq": _integers(3)},
        "mean_predictions",
    ),
    Case(
        "TextToSpectrogram",
        "FastSpeech2ConformerModel",
        FASTSPEECH,
        TEXT,
        refusal="how long its speech is",
    ),
    Case(
        "TextToSpectrogram",
        "SpeechT5ForTextToSpeech",
        SPEECHT5,
        TEXT | SPECTROGRAMS,
        refusal="draws random numbers",
    ),
    Case(
        "TextToSpectrogram",
        "SpeechT5ForTextToSpeech",
        SPEECHT5,
        TEXT,
        refusal="inputs are .*decoder_input_values",
    ),
    Case("TextToWaveform", "VitsModel", VITS, TEXT, refusal="how long its speech is"),
    Case("TextToWaveform", "BarkModel", BARK, TEXT, refusal="no forward pass"),
    Case(
        "TextToWaveform",
        "MusicgenForConditionalGeneration",
        MUSICGEN,
        TEXT | {"decoder_input_ids": _integers(20, 2, 4)},
    ),
    Case(
        "TextToWaveform",
        "MusicgenForConditionalGeneration",
        MUSICGEN,
        TEXT,
        refusal="inputs are .*decoder_input_ids",
    ),
]
