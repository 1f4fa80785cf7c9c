"""Presents each kind of model to the exporters, as named inputs and named outputs."""
