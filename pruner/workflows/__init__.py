"""One-shot runs, on a checkpoint or a live model."""
