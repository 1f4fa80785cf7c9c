"""The REST server. This file imports nothing, so that `settings` loads without FastAPI."""
