"""Models that are plain functions, and a tokenizer that needs no download."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from pruner.models.protocol import Intake

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "a", "very", "é"]


@dataclass
class Function:
    function: Callable = lambda inputs: inputs
    task: str = "other"
    intake: Intake = field(default_factory=lambda: Intake("x"))
    parameters: int = 100
    runs: int = 0

    def run(self, inputs):
        self.runs += 1
        outputs = self.function(inputs)
        return outputs if isinstance(outputs, list) else [outputs]


@cache
def tokenizer():
    from transformers import BertTokenizer

    return BertTokenizer({word: index for index, word in enumerate(WORDS)}, do_lower_case=False)


def text_model(function=None, task="logits", **intake):
    names, optional = {"input_ids": "input_ids"}, ("attention_mask", "token_type_ids")
    intake = {"most_tokens": 512, "label_names": ("NEGATIVE", "POSITIVE"), **intake}
    return Function(function, task, Intake(names, optional, tokenizer(), **intake))


def joined(spool, key=None):
    return np.concatenate([batch if key is None else batch[key] for batch in spool])


def token_rows(samples):
    return [
        ids[mask == 1].tolist()
        for batch in samples.inputs
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]
