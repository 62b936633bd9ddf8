"""Helpers that every layer uses: files, arrays, argument checks and progress bars."""
