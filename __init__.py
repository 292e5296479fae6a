"""gpro-data."""
