"""Predict when weights stored in bf16, fp8 or any short format stop changing."""

__version__ = "0.1.0"
