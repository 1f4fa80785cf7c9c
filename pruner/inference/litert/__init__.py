"""Exports models as .tflite files, and runs those files in LiteRT."""
