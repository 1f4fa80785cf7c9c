"""Prunes while a model trains: a callback for `fit`, and a hook for custom loops."""
