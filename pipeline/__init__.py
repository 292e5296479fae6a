"""All the stages in one command."""
