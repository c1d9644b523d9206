"""Loads and saves quantized checkpoints, with no quantization library."""
