"""Records, settings and errors shared by every stage."""
