"""Judges a model folder with plain transformers, and nothing of pruner's."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.timing import median_seconds

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def load(folder):
    """Load a model as its config names it, and insist that every key fits."""
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values()), loading
    return model.eval().requires_grad_(False)


def text_batches(folder, texts, size=32):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for start in range(0, len(texts), size):
        yield tokenizer(texts[start : start + size], padding=True, return_tensors="pt")


def image_batches(folder, files, size=16):
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    for start in range(0, len(files), size):
        images = [Image.open(file).convert("RGB") for file in files[start : start + size]]
        yield processor(images, return_tensors="pt")


def read_labelled(path: Path):
    """The texts, shortest first, and their labels."""
    rows = sorted(map(json.loads, path.read_text().splitlines()), key=lambda row: len(row["text"]))
    return [row["text"] for row in rows], [row["label"] for row in rows]


def accuracy(model, batches, labels):
    guesses = torch.cat([model(**batch).logits.argmax(-1) for batch in batches])
    return float(np.mean(guesses.numpy() == labels))


def text_accuracy(folder, path):
    texts, labels = read_labelled(path)
    return accuracy(load(folder), text_batches(folder, texts), labels)


def image_accuracy(folder, images):
    """`images` has a subfolder for each class index."""
    files = sorted(images.glob("*/*.jpg"))
    return accuracy(load(folder), image_batches(folder, files), [int(f.parent.name) for f in files])


def perplexity(folder, windows):
    model = load(folder)
    losses = [model(ids, labels=ids).loss for ids in torch.as_tensor(windows).long()[:, None]]
    return float(np.exp(np.mean(losses)))


def mean_cosine(dense, pruned, batches):
    """Of the mean over tokens for text, and of the pooled output for images."""
    models, cosines = [load(dense), load(pruned)], []
    for batch in batches:
        outputs = [model(**batch) for model in models]
        if "attention_mask" in batch:
            mask = batch["attention_mask"][..., None]
            pooled = [(own.last_hidden_state * mask).sum(1) for own in outputs]
        else:
            pooled = [own.pooler_output for own in outputs]
        cosines.append(torch.cosine_similarity(*pooled))
    return float(torch.cat(cosines).mean())


def copying_agreement(dense, pruned, batches):
    """The share of equal top tokens, where an encoder-decoder is given its input as the target."""
    models, equal = [load(dense), load(pruned)], []
    for batch in batches:
        first, second = (m(**batch, labels=batch["input_ids"]).logits.argmax(-1) for m in models)
        equal.append((first == second)[batch["attention_mask"].bool()])
    return float(torch.cat(equal).float().mean())


def times_faster(dense, pruned, batches):
    def run(model):
        for batch in batches:
            model(**batch)

    calls = {"dense": partial(run, load(dense)), "pruned": partial(run, load(pruned))}
    seconds = median_seconds(calls, rounds=5)
    return seconds["dense"] / seconds["pruned"]
