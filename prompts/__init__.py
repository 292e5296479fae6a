"""Every prompt, as a template file."""
