"""Works out from a transformers model's head what it gives, and how it takes its labels."""

import inspect
import re
from typing import Any, get_args

import transformers

from pruner.data.runnable import Task
from pruner.models.transformers.arguments import has_two_towers, is_encoder_decoder

_CHOOSES_ONE = re.compile(r"MaskedLM|MultipleChoice|QuestionAnswering|NextSentence|CTC")
_PREDICTION = re.compile(r"logits_|iou_scores|pred_masks|audio_values|waveform|spectrogram")
_PRETRAINS_WITHOUT_TOKEN_LOGITS = ("electra", "funnel", "wav2vec2")


def task_of(module: Any) -> Task:
    """Return what the main output holds. transformers names its classes after their heads."""
    name, config = type(module).__name__, module.config
    if "Classification" in name:
        return _task_of_classifier(config)
    if "PreTraining" in name:
        predicts_tokens = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        is_exception = config.model_type in _PRETRAINS_WITHOUT_TOKEN_LOGITS
        return "logits" if predicts_tokens and not is_exception else "other"
    if name == "TapasForQuestionAnswering":  # It says yes or no to each cell of a table.
        return "binary logits"
    if _CHOOSES_ONE.search(name):
        return "logits"
    if module.can_generate() and not name.endswith("ToSpeech"):
        return "logits" if is_encoder_decoder(module) else "language"
    is_bare = name.endswith(("Model", "WithProjection")) and not has_two_towers(module)
    return "embedding" if is_bare and not _declares_prediction(module) else "other"


def _declares_prediction(module: Any) -> bool:
    """Whether `forward` declares a head's output. SAM and codecs are named like bare encoders."""
    declared = inspect.signature(module.forward).return_annotation
    kinds = get_args(declared) or [declared]
    fields = [name for kind in kinds for name in getattr(kind, "__dataclass_fields__", ())]
    return any(map(_PREDICTION.match, fields))


def _task_of_classifier(config: Any) -> Task:
    """Read `problem_type` as the library's loss does."""
    problem_type = getattr(config, "problem_type", None)
    if problem_type == "multi_label_classification":
        return "binary logits"
    return "scores" if problem_type == "regression" or config.num_labels == 1 else "logits"
