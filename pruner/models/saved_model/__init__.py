"""Runs and calibrates SavedModels through their serving signature."""
