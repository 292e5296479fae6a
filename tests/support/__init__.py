"""Real parts, made small, for the tests to share."""
