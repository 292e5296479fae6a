"""A transformers vision-language model, opened up so that its decoder can be run layer by layer."""
