"""Prunes a safetensors checkpoint shard by shard, locally or on Ray, and can resume."""
