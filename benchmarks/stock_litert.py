"""The accuracy of full-integer .tflite classifiers, with only LiteRT.

python -m benchmarks.stock_litert test.npz dense.tflite small.tflite

The data has the arrays `inputs` and `labels`.
"""

import argparse
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from benchmarks.timing import print_table


def accuracy(path, inputs, labels):
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero_point = source["quantization"]
    integers = np.clip(np.round(inputs / scale) + zero_point, -128, 127).astype(np.int8)
    guesses = []
    for sample in integers:
        interpreter.set_tensor(source["index"], sample[None])
        interpreter.invoke()
        guesses.append(interpreter.get_tensor(result["index"]).argmax())
    return float(np.mean(guesses == labels))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    options = parser.parse_args()
    with np.load(options.data) as data:
        inputs, labels = data["inputs"], data["labels"]
    sizes = [path.stat().st_size for path in options.files]
    print_table(
        ["File", "Size", "Share of the first", "Accuracy"],
        [
            [
                path.name,
                f"{size / 1000:.1f} kB",
                f"{size / sizes[0]:.1%}",
                f"{accuracy(path, inputs, labels):.2%}",
            ]
            for path, size in zip(options.files, sizes, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
