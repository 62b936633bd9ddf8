"""Rounding and counting."""
