"""Opens a Hugging Face folder as a model, and checks how that model takes its samples."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from pruner.data.request import MASK, TOKENS
from pruner.errors import PrunerError
from pruner.formats.protocol import Checkpoint
from pruner.models.precision import full_precision
from pruner.models.transformers.input_spec import read_input_spec
from pruner.models.transformers.model import TransformersModel
from pruner.models.transformers.network import Network, read_spec
from pruner.models.transformers.readout import readout_of
from pruner.models.transformers.sentences import load_sentence_modules
from pruner.models.transformers.single_samples import is_close, padding_is_ignored
from pruner.models.transformers.tensors import to_torch


def open_transformers(path: Path, checkpoint: Checkpoint) -> TransformersModel:
    spec, sentence_modules = read_spec(path), load_sentence_modules(path)
    if sentence_modules is not None:
        spec = replace(spec, module_class=sentence_modules.encoder_class)
    stored = {info.name: to_torch(checkpoint.read(info.name)) for info in checkpoint.tensors}
    network = Network(spec, stored)
    input_spec = read_input_spec(path, network.module, sentence_modules)
    model = TransformersModel(network, readout_of(network, sentence_modules), input_spec)
    if sentence_modules is not None:
        with full_precision():
            [output] = model.run(sentence_modules.trial_inputs)
        if not is_close(output, sentence_modules.trial_output):
            raise PrunerError(
                f"sentence-transformers runs {path} in a way that cannot be followed here: the "
                "two outputs for a trial sentence differ"
            )
    return replace(model, input_spec=replace(input_spec, ignores_padding=_ignores_padding(model)))


def _ignores_padding(model: TransformersModel) -> bool:
    """Try a model of text on a random batch in which one sample is padded on the right."""
    tokenizer = model.input_spec.tokenizer
    if tokenizer is None or list(model.input_spec.names) != [TOKENS]:
        return True
    with suppress(PrunerError):  # It may need further inputs. Each real batch is checked anyway.
        tokens = model.random_inputs()[TOKENS]
        mask = np.ones_like(tokens)
        tokens[0], mask[0, ..., -2:] = np.roll(tokens[0], -2, axis=-1), 0
        inputs = {TOKENS: np.where(mask, tokens, tokenizer.pad_token_id or 0), MASK: mask}
        return padding_is_ignored(model.run_batch, inputs, model.run_batch(inputs))
    return True
