"""Proves what a model's modules compute, from their code, and notices when a proof no longer holds."""
