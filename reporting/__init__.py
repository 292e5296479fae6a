"""Read-only accounts of a workspace."""
