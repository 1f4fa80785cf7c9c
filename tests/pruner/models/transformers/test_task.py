import pytest
import torch
import transformers

from pruner.models.transformers.task import task_of


@pytest.mark.parametrize(
    ("name", "settings", "task"),
    [
        ("BertForSequenceClassification", {"num_labels": 3}, "logits"),
        ("BertForSequenceClassification", {"num_labels": 1}, "scores"),
        ("BertForSequenceClassification", {"problem_type": "regression"}, "scores"),
        (
            "ViTForImageClassification",
            {"problem_type": "multi_label_classification"},
            "binary logits",
        ),
        ("BertForTokenClassification", {}, "logits"),
        ("BertForMaskedLM", {}, "logits"),
        ("BertForMultipleChoice", {}, "logits"),
        ("BertForNextSentencePrediction", {}, "logits"),
        ("BertForQuestionAnswering", {}, "logits"),
        ("BertForPreTraining", {}, "logits"),
        ("ElectraForPreTraining", {}, "other"),
        ("ViTMAEForPreTraining", {}, "other"),
        ("SegformerForSemanticSegmentation", {}, "other"),
        ("YolosForObjectDetection", {}, "other"),
        ("T5ForConditionalGeneration", {}, "logits"),
        ("GPT2LMHeadModel", {}, "language"),
        ("BertModel", {}, "embedding"),
        ("CLIPModel", {}, "other"),
    ],
)
def test_the_head_says_what_the_output_is(name, settings, task):
    kind = getattr(transformers, name)
    with torch.device("meta"):
        assert task_of(kind(kind.config_class(**settings))) == task
