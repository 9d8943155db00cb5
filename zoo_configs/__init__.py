"""Training configs in RL Zoo format, one file per algorithm."""
