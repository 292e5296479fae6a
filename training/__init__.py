"""Training GPR modules on a curriculum folder: warm start, then PPO."""
