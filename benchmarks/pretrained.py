"""Prunes and shrinks Hugging Face models by the command, and judges them in stock transformers.

Each case is MODEL/RECIPE, such as distilbert/quarter-mlp. docs/benchmarks.md describes the data.
"""

import argparse
import functools
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import command, stock
from benchmarks.timing import print_table
from pruner.formats import locate

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
OUT = Path("out/pretrained").resolve()
BLOCKS = {"sparsity": 0.5, "block": "4x4", "pooling": "l2"}
RECIPES = {
    "4x4": BLOCKS,
    "4x1": {**BLOCKS, "block": "4x1"},
    "1x1": {"sparsity": 0.5},
    "2:4": {"pattern": "2:4"},
    "half-mlp": {"shrink": 0.5},
    "quarter-mlp": {"shrink": 0.75},
    "twice": {"shrink": "auto", "goal": {"speedup": 2}},
    "thrice": {"shrink": "auto", "drop_layers": "auto", "goal": {"speedup": 3}},
}
RECOVER = {"epochs": 1, "minutes": 20}


@dataclass(frozen=True)
class Subject:
    name: str
    calibration: dict
    evaluation: dict
    judge: Callable[[Path, Path], float]
    """From the dense folder and another to the latter's figure."""
    timed_on: Callable[[Path], list] | None = None
    for_recovery: dict | None = None
    rules: tuple = ()


def subjects(data: Path, split: str) -> dict[str, Subject]:
    train, labelled = data / "sst-2/train.txt", data / f"sst-2/{split}.jsonl"
    wikitext, photographs = data / "wikitext-2", data / "imagenet-sample"
    windows = dict(np.load(wikitext / "gpt2-tokens.npz"))
    for name, ids in windows.items():
        np.savez(OUT / f"{name}.npz", input_ids=ids)
    for file in sorted(photographs.glob("test/*.jpg"))[::5]:
        (OUT / f"images/{int(file.stem)}").mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, OUT / f"images/{int(file.stem)}/0.jpg")
    texts, _ = stock.read_labelled(labelled)
    (OUT / "sentences.txt").write_text("\n".join(texts))
    sentences, few_images = {"data": OUT / "sentences.txt"}, sorted(photographs.glob("test/*"))[::5]

    def own_windows(folder):
        tokenizer = stock.transformers.AutoTokenizer.from_pretrained(folder)
        ids = tokenizer((wikitext / "test.txt").read_text())["input_ids"]
        every = np.reshape(ids[: len(ids) // 256 * 256], (-1, 256))
        return every[np.linspace(0, len(every) - 1, 8).round().astype(int)]

    return {
        "distilbert": Subject(
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            {"data": train},
            {"data": labelled},
            lambda _, folder: stock.text_accuracy(folder, labelled),
            lambda folder: list(stock.text_batches(folder, texts, 16))[2::8],
            {"data": train, "samples": 8000},
        ),
        "distilgpt2": Subject(
            "distilbert/distilgpt2",
            {"data": OUT / "calibration.npz"},
            {"data": OUT / "test.npz"},
            lambda _, folder: stock.perplexity(folder, windows["test"]),
            lambda _: [{"input_ids": stock.torch.as_tensor(windows["test"][:2]).long()}],
            {"data": wikitext / "valid.txt", "samples": 512},
        ),
        "minilm": Subject(
            "sentence-transformers/all-MiniLM-L6-v2",
            {"data": train},
            sentences,
            lambda dense, folder: stock.mean_cosine(
                dense, folder, stock.text_batches(dense, texts)
            ),
            lambda folder: list(stock.text_batches(folder, texts, 16))[2::8],
            {"data": train, "samples": 4096},
        ),
        "vit": Subject(
            "google/vit-base-patch16-224",
            {"data": photographs / "calibration", "samples": 40},
            {"data": OUT / "images", "samples": 8},
            lambda _, folder: stock.image_accuracy(folder, OUT / "images"),
            rules=({"match": ["*patch_embeddings*", "classifier.*"], "skip": True},),
        ),
        "t5": Subject(
            "google-t5/t5-small",
            {"data": train, "samples": 512},
            {**sentences, "samples": 64},
            lambda a, b: stock.copying_agreement(a, b, stock.text_batches(a, texts[::8])),
        ),
        "dinov2": Subject(
            "facebook/dinov2-small",
            {"data": photographs / "calibration", "samples": 48},
            {"data": photographs / "test", "samples": 16},
            lambda a, b: stock.mean_cosine(a, b, stock.image_batches(a, few_images)),
        ),
        "smollm2": Subject(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            {"data": wikitext / "valid.txt", "samples": 24},
            {"data": wikitext / "test.txt", "samples": 8},
            lambda dense, folder: stock.perplexity(folder, own_windows(dense)),
        ),
    }


def recipe_for(subject: Subject, name: str) -> dict:
    """`name` is one of RECIPES, perhaps with +magnitude, +recover, or +brief for its defaults."""
    base, _, extra = name.partition("+")
    recipe = {"input": f"hf://{subject.name}", "rules": subject.rules, **RECIPES[base]}
    if extra != "magnitude":
        recipe |= {"calibration": subject.calibration, "evaluation": subject.evaluation}
    if extra == "recover":
        recipe |= {"calibration": subject.for_recovery, "recover": RECOVER}
    if extra == "brief":
        recipe |= {"recover": {"epochs": 1}}
    return recipe


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--split", default="dev", help="of SST-2; test is for published figures")
    parser.add_argument("--judge-only", action="store_true", help="reuse the folders of a last run")
    arguments = parser.parse_args()
    OUT.mkdir(parents=True, exist_ok=True)
    known = subjects(arguments.data.resolve(), arguments.split)

    @functools.cache
    def dense_of(model):
        folder = locate(f"hf://{known[model].name}")
        return folder, known[model].judge(folder, folder)

    def row(case):
        model, _, name = case.partition("/")
        subject, output = known[model], OUT / f"{model}-{name.replace(':', 'of')}"
        own_account = ["", "", "", ""]
        if not arguments.judge_only:
            report, seconds, peak = command.prune(recipe_for(subject, name), output)
            found = report["comparison"] or {}
            figures = [
                f"{found[key]:.4g}" if found.get(key) else "" for key in ("pruned", "times_faster")
            ]
            own_account = [*figures, f"{seconds:.0f}", peak]
        (dense, before), speed = dense_of(model), ""
        if subject.timed_on and "shrink" in recipe_for(subject, name):
            speed = f"{stock.times_faster(dense, output, subject.timed_on(dense)):.2f}"
        return case, f"{before:.4g}", f"{subject.judge(dense, output):.4g}", speed, *own_account

    header = ["Case", "Dense", "Pruned", "Times as fast", "Reported", "Reported speed"]
    print_table([*header, "Seconds", "Peak MiB"], map(row, arguments.cases))


if __name__ == "__main__":
    main()
