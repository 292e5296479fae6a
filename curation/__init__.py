"""Choosing what to train on: ingesting, mining and the curriculum."""
