"""Model families, GPR modules, the decode loop and checkpoints."""
