"""Files: saved models, checkpoints and matrices."""
