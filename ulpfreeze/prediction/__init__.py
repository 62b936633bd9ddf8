"""From the stream to shares, freeze steps and advice."""
