"""Checkpoints on disk: containers, trainers' layouts, optimizer state and the rates used."""
