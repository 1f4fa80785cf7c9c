"""Exports models as .onnx files, and runs those files in ONNX Runtime."""
