"""Runs a model's steps: the model runner, its CUDA graphs, prefill, scoring and routing."""
