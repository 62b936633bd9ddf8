"""Real trainers, started under `ulpfreeze run`, against the config readers and a float32 shadow."""
