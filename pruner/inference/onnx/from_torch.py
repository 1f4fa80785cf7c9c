"""Writes a Hugging Face model as a float32 ONNX graph, with PyTorch's exporter."""

import re
from pathlib import Path

import onnx
import torch

from pruner.errors import PrunerError
from pruner.inference.onnx.graph import CANNOT_CONVERT, OPSET
from pruner.inference.sources.transformers import TransformersSource
from pruner.models.transformers.library import calling_transformers


class _Positional(torch.nn.Module):
    """The exporter passes inputs and takes outputs by position."""

    def __init__(self, source: TransformersSource) -> None:
        super().__init__()
        self.module, self._call = source.module, source.call
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._call(*tensors).values())


def write_graph(source: TransformersSource, path: Path) -> None:
    """Write `path`. The weights of a model above 2 GiB go into files beside it."""
    example, axes = source.batch_to_trace(), source.varying_axes()
    (outputs,) = source.run([example])
    with calling_transformers(CANNOT_CONVERT), torch.no_grad():
        # Plain attention exports to fewer ops than PyTorch's fused kind, and so runs faster.
        source.module.model.set_attn_implementation("eager")
        try:
            torch.onnx.export(
                _Positional(source),
                tuple(map(torch.tensor, example.values())),
                str(path),
                input_names=list(example),
                output_names=list(outputs),
                dynamic_axes=axes | {name: {0: "batch"} for name in outputs},
                opset_version=OPSET,
                # The tracing exporter takes a third of the time, and a search exports often.
                dynamo=False,
                keep_initializers_as_inputs=False,
            )
        except torch.onnx.errors.UnsupportedOperatorError as error:
            op = re.search(r"\w+::\w+", str(error))
            raise PrunerError(
                f"{CANNOT_CONVERT}: it has no {op[0] if op else 'such op'}"
            ) from error

    model = onnx.load(path, load_external_data=False)
    kept = {value.name: value for value in model.graph.input}
    if list(kept) != list(example):  # The exporter drops the inputs that nothing reads.
        inputs = [
            kept.get(name)
            or onnx.helper.make_tensor_value_info(
                name,
                onnx.helper.np_dtype_to_tensor_dtype(values.dtype),
                [axes[name].get(axis, size) for axis, size in enumerate(values.shape)],
            )
            for name, values in example.items()
        ]
        model.graph.ClearField("input")
        model.graph.input.extend(inputs)
        onnx.save(model, path)
