"""A CUDA graph as plain data, and the files that it is written as. See docs/dumps.md."""
