"""Scoring models on rows they were not trained on."""
