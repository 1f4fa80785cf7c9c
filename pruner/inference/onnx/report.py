"""The result of `export_onnx`."""

from dataclasses import dataclass

from rich.filesize import decimal


@dataclass(frozen=True)
class OnnxReport:
    """What the written file holds, and how close it is to the model. Print it for a summary."""

    size: int
    """In bytes."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """The main one comes first."""
    int8_share: float
    """The share of the kernels' and embeddings' weights that are stored in 8 bits."""
    error: float
    """The relative L2 error of the file's worst output against the model's."""

    def __str__(self) -> str:
        share = self.int8_share
        weights = f"{share:.0%} of the weights in int8" if share else "the weights in float32"
        return (
            f"Inputs: {', '.join(self.inputs)}\n"
            f"Outputs: {', '.join(self.outputs)}\n"
            f"Size: {decimal(self.size)}, with {weights}\n"
            f"Outputs are within {self.error:.1e} of the model's, relative to their size"
        )
