"""Files, folders, arrays and live runs, as one stream of weights and updates."""
