"""DistilBERT as an int8 .onnx file: the plain route, pruner's dense export, and a shrunk one.

    python -m benchmarks.export_onnx CORPORA/sst-2 dense             # beside the plain route
    python -m benchmarks.export_onnx CORPORA/sst-2 shrunk --runs 5   # reported and measured speed
    python -m benchmarks.export_onnx CORPORA/sst-2 search            # a search with each output

benchmarks/stock_onnx.py measures the files, in a process of its own. They are kept in `--out`.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic

import pruner
from benchmarks import command, stock_onnx
from benchmarks.timing import print_table

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def plain_route(output):
    """Export as a user of PyTorch and ONNX Runtime would, with their default settings."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(
        ["a fine film", "dull"], padding=True, return_tensors="pt"
    )
    names, graph = ["input_ids", "attention_mask"], output.with_suffix(".float.onnx")
    torch.onnx.export(
        model,
        tuple(tokens[name] for name in names),
        graph,
        input_names=names,
        output_names=["logits"],
        dynamic_axes={name: {0: "batch", 1: "length"} for name in names} | {"logits": {0: "batch"}},
        dynamo=False,
    )
    quantize_dynamic(graph, output, weight_type=QuantType.QInt8)
    graph.unlink()


def measured(files, labelled, *flags):
    """Measure `files` on the `labelled` sentences, with the tokenizer that lies beside them."""
    words = [files[0].with_name("tokenizer.json"), labelled, *files, "--json", *flags]
    script = [sys.executable, "-m", stock_onnx.__name__, *map(str, words)]
    return json.loads(subprocess.check_output(script))


def recipe(options, **settings):
    return {
        "input": f"hf://{MODEL}",
        "calibration": {"data": options.corpus.resolve() / "train.txt", "samples": options.samples},
        "evaluation": {"data": options.corpus.resolve() / "dev.jsonl"},
        **settings,
    }


def dense_export(options):
    path = options.out / "dense.onnx"
    pruner.export_onnx(f"hf://{MODEL}", path, int8=True, force=True)
    return path


def dense(options):
    plain_route(options.out / "plain.onnx")
    files = [options.out / "plain.onnx", dense_export(options)]
    stock_onnx.print_results(measured(files, options.corpus / "dev.jsonl"))


def shrunk(options):
    files, rows = [dense_export(options), options.out / "shrunk.onnx"], []
    for _ in range(options.runs):
        finished = command.prune(recipe(options, shrink=0.75, quantize="int8"), files[1])
        reported = finished.report["comparison"]
        flags = "--batch", reported["batch_size"], "--threads", reported["threads"]
        results = measured(files, options.corpus / "dev.jsonl", *flags)
        speeds = reported["times_faster"], results[1]["times_faster"]
        accuracies = reported["pruned"], results[1]["accuracy"]
        rows.append([*(f"{x:.2f}" for x in speeds), *(f"{x:.1%}" for x in accuracies)])
    stock_onnx.print_results(results)
    print_table(["Reported speed", "The script's", "Reported accuracy", "The script's"], rows)


def search(options):
    rows = []
    for name, settings in (("searched", {}), ("searched.onnx", {"quantize": "int8"})):
        settings |= {"shrink": "auto", "goal": {"speedup": options.speedup}}
        finished = command.prune(recipe(options, **settings), options.out / name)
        found = finished.report["comparison"]
        speed, accuracy = f"{found['times_faster']:.2f}", f"{found['pruned']:.1%}"
        rows.append([name, f"{finished.seconds:.0f} s", speed, accuracy])
    print_table(["Output", "Time", "Times as fast", "Accuracy"], rows)


def main():
    cases = {case.__name__: case for case in (dense, shrunk, search)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="A folder with train.txt and dev.jsonl.")
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--samples", type=int, default=1024, help="For calibration.")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--speedup", type=float, default=2, help="The goal of the search.")
    parser.add_argument("--out", type=Path, default=Path("out/export-onnx"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(options.out)
    for name in options.cases:
        cases[name](options)


if __name__ == "__main__":
    main()
