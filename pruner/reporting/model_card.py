"""The note with which a pruned model's card begins."""

from pruner.reporting.report import Report


def card_note(report: Report) -> str:
    """Say in Markdown what was removed and what that cost. It holds no name from the model."""
    blocks = sorted({tensor.block for tensor in report.tensors if tensor.block and tensor.removed})
    share = f"{report.model_sparsity or 0:.1%} of its {report.weights:,} weights"
    if blocks:
        sizes = " and ".join(f"{rows}×{columns}" for rows, columns in blocks)
        removed = f"{share} were set to zero, in blocks of {sizes}."
    else:
        removed = f"{share} were cut out, as whole units or layers."
    cost = (
        f"Measured: {report.comparison}." if report.comparison else "Its quality was not measured."
    )
    return (
        f"> **This model was pruned.** {removed}\n> {cost}\n"
        "> The rest of this card, and every figure in it, describes the model before that."
    )
