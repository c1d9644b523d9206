"""transformers' `generate` on our steps."""
