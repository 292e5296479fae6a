"""Talking to OpenAI-compatible APIs, and paying for them."""
