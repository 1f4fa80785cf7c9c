"""Safetensors files, their shards, and the Hugging Face folders around them."""
