"""Reading data into the workspace."""
