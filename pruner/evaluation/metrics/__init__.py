"""The measures of a model's quality. `base.py` describes the steps that they all follow."""
