"""Hugging Face models, which torch runs."""
