"""Measures models on samples: their quality by a metric, and their speed."""
