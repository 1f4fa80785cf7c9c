"""Tiny Hugging Face model folders, made from configs, each with a tokenizer or image processor."""

import json
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

from pruner.formats.safetensors.model_folder import ModelFolder
from pruner.models.transformers.opening import open_transformers

torch.set_num_threads(1)  # On tiny models, threads only wait for each other.

_PROSE = (
    "the a this that film story actor music scene ending is was seems feels very quite not never "
    "good bad dull fine great awful funny slow long short and but or so it we they liked hated saw"
)
WORDS = [*_PROSE.split(), "."]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
VOCABULARY = len(SPECIAL) + len(WORDS)
POSITIONS = 32
IMAGE_SIZE = 16
LABELS = {"id2label": {0: "negative", 1: "neutral", 2: "positive"}}

_LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = {"vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS}
_BERT = {**_LAYERS, **_TEXT, "intermediate_size": 40}
_VIT = {**_LAYERS, "image_size": IMAGE_SIZE, "patch_size": 4}
_ENDS = {"bos_token_id": 2, "eos_token_id": 3}
_GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": POSITIONS, **_ENDS}
_T5 = {"d_model": 16, "d_kv": 4, "d_ff": 40, "num_layers": 2, "num_heads": 4, "eos_token_id": 3}
_DISTILBERT = {"dim": 16, "n_layers": 2, "n_heads": 4, "hidden_dim": 40}
_RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1]}
_SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2}
_SWIN |= {"image_size": IMAGE_SIZE, "patch_size": 2}

KINDS = {
    "bert": ("BertForSequenceClassification", {**_BERT, **LABELS}),
    "encoder": ("BertModel", _BERT),
    "distilbert": ("DistilBertForSequenceClassification", {**_DISTILBERT, **_TEXT, **LABELS}),
    "gpt2": ("GPT2LMHeadModel", {**_GPT2, "vocab_size": VOCABULARY}),
    "llama": ("LlamaForCausalLM", {**_BERT, **_ENDS, "num_key_value_heads": 2}),
    "qwen3": ("Qwen3ForCausalLM", {**_BERT, **_ENDS, "num_key_value_heads": 2, "head_dim": 8}),
    "t5": (
        "T5ForConditionalGeneration",
        {**_T5, "vocab_size": VOCABULARY, "decoder_start_token_id": 0},
    ),
    "vit": ("ViTForImageClassification", {**_VIT, "intermediate_size": 40, **LABELS}),
    "swin": ("SwinForImageClassification", {**_SWIN, **LABELS}),
    "dinov2": ("Dinov2Model", _VIT),
    "resnet": ("ResNetForImageClassification", {**_RESNET, **LABELS}),
}


def make_folder(folder, kind, *, architecture=None, dtype=torch.float32, **settings) -> Path:
    """Save one of `KINDS`, or another `architecture` with the same config values."""
    usual, defaults = KINDS[kind]
    module_class = getattr(transformers, architecture or usual)
    torch.manual_seed(0)
    module = module_class(module_class.config_class(**{**defaults, **settings}))
    randomise(module)
    module.to(dtype).save_pretrained(folder)
    if module.main_input_name == "pixel_values":
        size = {"height": IMAGE_SIZE, "width": IMAGE_SIZE}
        transformers.ViTImageProcessorPil(size=size).save_pretrained(folder)
    else:
        make_tokenizer(is_causal=kind in ("gpt2", "llama")).save_pretrained(folder)
    return Path(folder)


def make_sentence_folder(folder) -> Path:
    """An encoder with mean pooling and normalization, as older sentence-transformers saved it."""
    folder = make_folder(folder, "encoder")
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(paths.items())
    ]
    pooling = {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 24}))
    return folder


def open_folder(folder):
    return open_transformers(folder, ModelFolder(folder))


def stock_module(folder):
    """The model as its users load it."""
    [architecture] = json.loads((folder / "config.json").read_text())["architectures"]
    module_class = getattr(transformers, architecture)
    module, loading = module_class.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading.values()), loading
    return module


def skip(module, *paths):
    """Make the stock module pass on the input of these layers in place of their output."""

    def hook(_, args, result):
        return (args[0], *result[1:]) if isinstance(result, tuple) else args[0]

    for path in paths:
        module.get_submodule(path).register_forward_hook(hook)
    return module


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(3, 12))) for _ in range(count)]


def batch_for(model, samples=3, seed=0):
    """Images, or sentences of several lengths with their padding."""
    if model.input_spec.tokenizer:
        texts = sentences(samples, seed)
        return dict(model.input_spec.tokenizer(texts, padding=True, return_tensors="np"))
    shape = (samples, 3, IMAGE_SIZE, IMAGE_SIZE)
    return {"pixel_values": np.random.default_rng(seed).standard_normal(shape, np.float32)}


def randomise(module):
    """Fresh models have zero biases, equal gains and flat attention, which would hide mistakes."""
    for name, tensor in module.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim > 1:
            tensor.normal_(0, max(tensor[0].numel(), 16) ** -0.5)
        elif name.endswith(("bias", "mean")):
            tensor.normal_(0, 0.1)
        else:
            tensor.uniform_(0.5, 1.5)


def make_tokenizer(is_causal):
    """A causal model's has no pad token and adds no special ones, like GPT-2's."""
    vocabulary = {word: index for index, word in enumerate([*SPECIAL, *WORDS])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="[UNK]"))
    inner.normalizer = tokenizers.normalizers.Lowercase()
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"unk_token": "[UNK]", "eos_token": "[SEP]"}
    if not is_causal:
        special["pad_token"] = "[PAD]"
        inner.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, model_max_length=POSITIONS, **special
    )
