"""Chats, running text and very long texts, against the tokenizer's own results."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from pruner import PrunerError
from pruner.data import running_text
from pruner.data.runnable import InputSpec
from tests.pruner.data.files import jsonl, load, write
from tests.pruner.models.doubles import Function, token_rows

TEXT = "".join(np.random.default_rng(0).choice([*"abcdé ", "\n", "  ", ".\n\n"], 20_000))
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "{% if 'name' in m %}c{% endif %}{{ m.role[0] }} {{ m.content }}.{% endfor %}"
)
CHATS = [
    [{"role": "user", "content": "a cab"}],
    [{"role": "user", "content": "dab", "name": "d"}, {"role": "assistant", "content": "bad dad"}],
]


class Recording(PreTrainedTokenizerFast):
    def __call__(self, text, *arguments, **options):
        self.sizes.append(len(text))
        return super().__call__(text, *arguments, **options)


def language_model(kind="Metaspace", template=TEMPLATE):
    trained = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    trained.pre_tokenizer = getattr(tokenizers.pre_tokenizers, kind)()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=80, special_tokens=["<unk>", "<s>"])
    trained.train_from_iterator([TEXT], trainer)
    trained.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer = Recording(tokenizer_object=trained, bos_token="<s>", chat_template=template)
    tokenizer.sizes = []
    return Function(None, "language", InputSpec({"input_ids": "input_ids"}, (), tokenizer))


@pytest.mark.parametrize("kind", ["Metaspace", "ByteLevel"])
def test_windows_hold_the_whole_texts_tokens_and_each_starts_with_bos(kind, monkeypatch):
    monkeypatch.setattr(running_text, "_MIN_SECTION_CHARACTERS", 500)
    model = language_model(kind)
    bos, *ids = model.input_spec.tokenizer(TEXT)["input_ids"]
    expected = [[bos, *ids[at : at + 15]] for at in range(0, len(ids) - 14, 15)]
    assert token_rows(load(write("d.txt", TEXT), model, length=16, samples=10**6)) == expected


@pytest.mark.parametrize("text", [TEXT, TEXT.replace("\n", " ")], ids=["lines", "one line"])
def test_of_a_long_text_little_is_encoded_and_no_window_spans_a_gap(text, monkeypatch):
    monkeypatch.setattr(running_text, "_MIN_SECTION_CHARACTERS", 500)
    monkeypatch.setattr(running_text, "_MIN_ENCODED_CHARACTERS", 2000)
    model = language_model()
    tokenizer = model.input_spec.tokenizer
    rows = token_rows(load(write("d.txt", text), model, length=24, samples=8))
    assert sum(tokenizer.sizes) < len(text) / 4
    spelled = ("".join(tokenizer.convert_ids_to_tokens(row[1:])) for row in rows)
    starts = [text.index(window.replace("▁", " ").strip()) for window in spelled]
    assert (len(starts), starts[0]) == (8, len(text) - len(text.lstrip()))
    assert starts[-1] > 0.9 * len(text)


@pytest.mark.parametrize("side", ["left", "right"])
def test_only_the_kept_end_of_a_long_line_is_encoded(side):
    model = language_model()
    tokenizer = model.input_spec.tokenizer
    tokenizer.truncation_side = side
    rows = token_rows(load(jsonl({"text": TEXT}), model, length=16))
    assert max(tokenizer.sizes) < 1000
    assert rows == [tokenizer(TEXT, truncation=True, max_length=16)["input_ids"]]


def test_chats_give_the_tokens_of_the_models_template():
    model = language_model()
    expected = model.input_spec.tokenizer.apply_chat_template(CHATS)["input_ids"]
    pq.write_table(pa.table({"chat": CHATS}), "d.parquet")
    write("d.tsv", "\n".join(["id\tmessages", *(f"1\t{json.dumps(chat)}" for chat in CHATS)]))
    assert token_rows(load(jsonl(*({"messages": chat} for chat in CHATS)), model)) == expected
    assert token_rows(load("d.parquet", model, columns={"messages": "chat"})) == expected
    assert token_rows(load("d.tsv", model)) == expected


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        ({"messages": CHATS[0]}, None, "has no chat template"),
        ({"messages": [{"from": "human", "value": "a"}]}, TEMPLATE, "line 1, .*not a list like"),
        ({"messages": [{"role": "system", "content": "a"}]}, TEMPLATE, "line 1, .*no system role"),
        ({"conversation": CHATS[0]}, TEMPLATE, "{messages: conversation}"),
    ],
)
def test_a_chat_that_does_not_fit_is_refused(record, template, message):
    with pytest.raises(PrunerError, match=message):
        load(jsonl(record), language_model(template=template))
