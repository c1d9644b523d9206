"""Modules whose weights are quantized: our own, and those of other libraries that our step reads in place."""
