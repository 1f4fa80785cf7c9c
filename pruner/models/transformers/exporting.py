"""Wraps a Hugging Face model as a plain torch module, for an exporter to trace."""

from typing import Any

import torch

from pruner.errors import PrunerError
from pruner.models.transformers.arguments import completed_arguments, is_encoder_decoder
from pruner.models.transformers.network import Network
from pruner.models.transformers.readout import Readout


class ExportableModule(torch.nn.Module):
    """Takes tensors by the model's input names, and returns its outputs by name, the main first."""

    def __init__(self, network: Network, readout: Readout) -> None:
        super().__init__()
        if is_encoder_decoder(network.module) and network.module.can_generate():
            raise PrunerError(
                f"a {type(network.module).__name__} generates with an encoder and a decoder, which "
                "one exported file cannot do; write a folder instead"
            )
        self.model, self._readout = network.private_module(), readout
        self.sentence_modules = readout.sentence_modules  # So that their weights are exported.
        self.eval()

    def forward(self, **inputs: Any) -> dict[str, torch.Tensor]:
        arguments = completed_arguments(self.model, inputs)
        return self._readout.named_outputs(self.model(**arguments), arguments)
