"""Models that are plain functions, and a tokenizer that needs no download."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from pruner.data.runnable import InputSpec

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "a", "very", "é"]


@dataclass
class Function:
    function: Callable = lambda inputs: inputs
    task: str = "other"
    input_spec: InputSpec = field(default_factory=lambda: InputSpec("x"))
    parameters: int = 100
    runs: int = 0
    threads: int = 1

    def run(self, inputs):
        self.runs += 1
        outputs = self.function(inputs)
        return outputs if isinstance(outputs, list) else [outputs]


@cache
def tokenizer():
    from transformers import BertTokenizer

    return BertTokenizer({word: index for index, word in enumerate(WORDS)}, do_lower_case=False)


def text_model(function=None, task="logits", **input_spec):
    names, optional = {"input_ids": "input_ids"}, ("attention_mask", "token_type_ids")
    input_spec = {"most_tokens": 512, "label_names": ("NEGATIVE", "POSITIVE"), **input_spec}
    return Function(function, task, InputSpec(names, optional, tokenizer(), **input_spec))


def joined(batches, key=None):
    return np.concatenate([batch if key is None else batch[key] for batch in batches])


def token_rows(samples):
    return [
        ids[mask == 1].tolist()
        for batch in samples.inputs
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]
