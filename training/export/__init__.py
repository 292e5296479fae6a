"""Turning a checkpoint into a standard model or adapter, and checking the result."""
