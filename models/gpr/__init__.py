"""The Gated Perception-Reasoning modules."""
