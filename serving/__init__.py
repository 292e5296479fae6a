"""Our own OpenAI-compatible server."""
