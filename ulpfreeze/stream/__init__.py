"""Any run as one stream of weights and updates: chunks, samples, tensor names, the trace."""
