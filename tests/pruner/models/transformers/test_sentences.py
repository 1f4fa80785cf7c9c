"""Folders that sentence-transformers wrote, against what that library computes."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from pruner import PrunerError, PruningWarning, Recipe, export_onnx, prune_checkpoint
from pruner.data import load_samples
from pruner.formats.safetensors.config import update_json
from tests.pruner.models.transformers.folders import (
    make_folder,
    make_sentence_folder,
    open_folder,
    sentences,
)

pytestmark = pytest.mark.slow

TEMPLATE = "{% for m in messages %}the story {{ m['content'] }} . {% endfor %}"
TEXTS = sorted(sentences(6), key=lambda text: len(text.split()))


def save_model(home, *, pooling=None, further=(), template=None, **options):
    encoder = make_folder(home / "encoder", "encoder")
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(encoder)
    transformer = modules.Transformer(str(encoder), max_seq_length=12)
    parts = [transformer, modules.Pooling(16, **(pooling or {})), *further]
    model = SentenceTransformer(modules=parts, device="cpu", **options)
    model.save(str(home / "model"), create_model_card=False)
    return home / "model"


PROMPT = {"prompts": {"query": "the film is "}, "default_prompt_name": "query"}
CASES = {
    "a prompt": lambda: PROMPT,
    "a prompt that is not pooled": lambda: {**PROMPT, "pooling": {"include_prompt": False}},
    "a chat template": lambda: {"template": TEMPLATE, "pooling": {"pooling_mode": "lasttoken"}},
    "further modules": lambda: {
        "further": [
            modules.Dense(16, 16, use_residual=True),
            modules.Dropout(0.5),
            modules.LayerNorm(16),
            modules.Normalize(),
        ],
        "truncate_dim": 12,
    },
}


@pytest.mark.parametrize("case", CASES)
def test_embeddings_are_those_of_the_library(tmp_path, case):
    folder = save_model(tmp_path, **CASES[case]())
    model = open_folder(folder)
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    with closing(load_samples(tmp_path / "texts.txt", model, purpose="evaluation")) as samples:
        [batch] = samples.inputs
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    assert model.task == "embedding"
    np.testing.assert_allclose(model.run(batch)[0], expected, atol=1e-5)
    exported = model.exportable_module()(**{name: torch.tensor(x) for name, x in batch.items()})
    np.testing.assert_allclose(exported["sentence_embedding"], expected, atol=1e-5)


def test_the_reported_cosine_is_that_of_the_library(tmp_path):
    folder = save_model(tmp_path, further=[modules.Dense(16, 8)], **PROMPT)
    (tmp_path / "train.txt").write_text("\n".join(sentences(64, seed=1)))
    (tmp_path / "test.txt").write_text("\n".join(TEXTS))
    data = {"calibration": {"data": tmp_path / "train.txt"}}
    data["evaluation"] = {"data": tmp_path / "test.txt"}
    report = prune_checkpoint(folder, tmp_path / "out", Recipe(sparsity=0.5, **data))
    dense, pruned = (
        SentenceTransformer(str(path), device="cpu").encode(TEXTS, normalize_embeddings=True)
        for path in (folder, tmp_path / "out")
    )
    assert report.comparison.pruned == pytest.approx((dense * pruned).sum(1).mean(), abs=1e-5)


def test_a_folder_of_an_older_version_keeps_its_limit_on_tokens(tmp_path):
    spec = open_folder(make_sentence_folder(tmp_path)).input_spec
    assert spec.most_tokens == len(spec.encode_text("good " * 99, None)["input_ids"]) == 24


def test_neither_a_pickle_nor_a_folders_code_is_opened(tmp_path):
    folder = save_model(tmp_path, further=[modules.Dense(16, 8)])
    update_json(folder / "config.json", {"attn_implementation": "no-such-implementation"})
    assert open_folder(folder).task == "embedding"

    listed = json.loads((folder / "modules.json").read_text())
    listed[1]["type"] = "mine.Pooling"
    (folder / "mine.py").write_text("raise SystemExit")
    (folder / "modules.json").write_text(json.dumps(listed))
    with pytest.raises(PrunerError, match=r"mine\.Pooling"):
        open_folder(folder)

    (folder / "2_Dense/model.safetensors").rename(folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(PrunerError, match="a pickle is never opened"):
        open_folder(folder)


def test_a_reranker_is_fed_as_the_library_feeds_it(tmp_path):
    plain, folder = make_folder(tmp_path / "plain", "bert", id2label={0: "score"}), tmp_path / "m"
    CrossEncoder(str(plain), device="cpu", **PROMPT).save(str(folder), create_model_card=False)
    update_json(folder / "sentence_bert_config.json", {"max_seq_length": 16})
    pairs = [(TEXTS[0], text) for text in TEXTS]
    rows = (json.dumps({"text": a, "text_pair": b}) for a, b in pairs)
    (tmp_path / "pairs.jsonl").write_text("\n".join(rows))
    model = open_folder(folder)
    with closing(load_samples(tmp_path / "pairs.jsonl", model, purpose="evaluation")) as samples:
        [batch] = samples.inputs
    expected = CrossEncoder(str(folder), device="cpu").predict(pairs, activation_fn=lambda x: x)
    np.testing.assert_allclose(np.sort(model.run(batch)[0][:, 0]), np.sort(expected), atol=1e-5)


def test_the_first_module_of_an_early_folder_is_not_run_without_the_others(tmp_path):
    (tmp_path / "modules.json").write_text("[]")
    with pytest.raises(PrunerError, match="only the first module"):
        open_folder(make_folder(tmp_path / "0_Transformer", "encoder"))


def test_an_export_quotes_the_prompt_that_its_user_must_add(tmp_path):
    with pytest.warns(PruningWarning, match="prompt 'the film is '"):
        export_onnx(save_model(tmp_path, **PROMPT), tmp_path / "model.onnx")
