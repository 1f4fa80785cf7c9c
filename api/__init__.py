"""The REST server. This package imports nothing itself, so `settings` loads without FastAPI."""
