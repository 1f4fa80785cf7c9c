"""Searches for a speed in an int8 .onnx file, and confirms each result with only ONNX Runtime.

python -m benchmarks.export_goals CORPORA classifier   # DistilBERT, three times as fast
python -m benchmarks.export_goals CORPORA reranker     # MiniLM, twice as fast
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import transformers

import pruner
from benchmarks import command, export_onnx, reranking_data, stock_onnx
from benchmarks.timing import print_table
from pruner.reporting.comparison import Comparison

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def search(options, name, model, speedup, **data):
    """Return the dense int8 export, the searched file, and the comparison that was reported."""
    files = [options.out / f"{name}-{kind}.onnx" for kind in ("dense", "small")]
    if not files[0].exists():
        pruner.export_onnx(f"hf://{model}", files[0], int8=True)
    recipe = {"input": f"hf://{model}", "quantize": "int8", "shrink": "auto", **data}
    recipe |= {"goal": {"speedup": speedup}, **({"recover": True} if options.recover else {})}
    finished = command.prune(recipe, files[1])
    reported = Comparison.model_validate(finished.report["comparison"])
    widths = [group["kept"] for group in finished.report["groups"]]
    print(f"After {finished.seconds:.0f} s: {reported}\nWidths: {widths}\n", flush=True)
    print(*finished.report["remarks"], *finished.report["candidates"], sep="\n", file=sys.stderr)
    return files, reported


def classifier(options):
    folder, table = options.data / "sst-2", options.out / "reviews.csv"
    reviews = (folder / "train.txt").read_text().splitlines()
    pyarrow.csv.write_csv(pyarrow.table({"id": range(len(reviews)), "review": reviews}), table)
    data = {
        "calibration": {"data": table, "columns": {"text": "review"}, "samples": options.samples},
        "evaluation": {"data": folder / "dev.jsonl"},
    }
    files, reported = search(options, "classifier", export_onnx.MODEL, 3, **data)
    transformers.AutoTokenizer.from_pretrained(export_onnx.MODEL).save_pretrained(options.out)
    for split, rounds in (("dev", 5), ("test", 1)):
        flags = "--batch", reported.batch_size, "--threads", reported.threads, "--rounds", rounds
        results = export_onnx.measured(files, folder / f"{split}.jsonl", *flags)
        print(split)
        stock_onnx.print_results(results)


def reranker(options):
    reranking_data.write(options.data / "wikitext-2", options.out)
    columns = {"text": "query", "text_pair": "passage", "group": "qid"}
    data = {
        purpose: {"data": options.out / f"{purpose}.parquet", "columns": columns}
        for purpose in ("calibration", "evaluation")
    }
    files, reported = search(options, "reranker", RERANKER, 2, **data)

    rows = pq.read_table(options.out / "evaluation.parquet").to_pydict()
    tokenizer, size = transformers.AutoTokenizer.from_pretrained(RERANKER), reranking_data.PASSAGES
    queries = [
        tokenizer(rows["query"][at : at + size], rows["passage"][at : at + size], padding=True)
        for at in range(0, len(rows["qid"]), size)
    ]
    batches = [{name: np.int64(ids) for name, ids in query.items()} for query in queries]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    best = [model(**query.convert_to_tensors("pt")).logits.argmax().item() for query in queries]
    sessions = [stock_onnx.open_session(path, reported.threads) for path in files]
    times = stock_onnx.batch_seconds(sessions, batches, rounds=5)

    def row(path, session, seconds):
        same = np.mean(
            [stock_onnx.run(session, batch).argmax() for batch in batches] == np.array(best)
        )
        return path.name, f"{same:.0%}", f"{times[0] / seconds:.2f}"

    header = ["File", "Same top passage as the original", "Times as fast"]
    print_table(header, map(row, files, sessions, times))


def main():
    cases = {case.__name__: case for case in (classifier, reranker)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--samples", type=int, default=1024, help="sentences for the classifier")
    parser.add_argument("--recover", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("out/export-goals").resolve())
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.cases:
        cases[name](options)


if __name__ == "__main__":
    main()
