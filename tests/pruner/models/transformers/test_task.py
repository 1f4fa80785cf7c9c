import numpy as np
import pytest
import torch
import transformers

from pruner import compare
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
        ("SamModel", {}, "other"),
        ("EncodecModel", {}, "other"),
        ("TapasForQuestionAnswering", {}, "binary logits"),
    ],
)
def test_the_head_says_what_the_output_is(name, settings, task):
    kind = getattr(transformers, name)
    with torch.device("meta"):
        assert task_of(kind(kind.config_class(**settings))) == task


@pytest.mark.filterwarnings("ignore:the dense model's perplexity is only")
@pytest.mark.parametrize("family", ["MBart", "M2M100"])
def test_an_encoder_decoder_has_the_perplexity_of_its_own_loss(family, tmp_path):
    kind = getattr(transformers, f"{family}ForConditionalGeneration")
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{stack}_{k}": v for stack in ("encoder", "decoder") for k, v in sizes.items()}
    model = kind(kind.config_class(vocab_size=20, d_model=8, init_std=0.5, **sizes)).eval()
    model.save_pretrained(tmp_path)
    tokens, labels = np.random.default_rng(0).integers(3, 20, (2, 4, 6))
    labels[::2, 3:] = -100

    result = compare(tmp_path, tmp_path, (tokens, labels), metric="perplexity")

    loss = model(torch.tensor(tokens), labels=torch.tensor(labels)).loss
    assert result.dense == pytest.approx(loss.exp().item(), rel=1e-5)


def test_both_ends_of_an_answer_are_compared(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertForQuestionAnswering(transformers.BertConfig(vocab_size=20, **sizes))
    model.save_pretrained(tmp_path / "dense")
    model.qa_outputs.weight.data[1] *= -1
    model.save_pretrained(tmp_path / "pruned")
    tokens = np.random.default_rng(0).integers(3, 20, (8, 6))
    with pytest.warns(UserWarning, match="agreement on output end_logits"):
        result = compare(tmp_path / "dense", tmp_path / "pruned", tokens)
    assert (result.drop, result.worst_drop) == (0, 1)
