"""A run as a stream of weights and updates: chunks, sampling, tensor names and the trace file."""
