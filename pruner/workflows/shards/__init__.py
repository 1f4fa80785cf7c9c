"""Prunes a safetensors checkpoint shard by shard: here or on Ray, and resumably."""
