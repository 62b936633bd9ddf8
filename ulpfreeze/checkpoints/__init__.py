"""Read checkpoints: file formats, trainers' layouts, optimizer state and learning rates."""
