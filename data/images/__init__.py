"""Finding, decoding and comparing images."""
