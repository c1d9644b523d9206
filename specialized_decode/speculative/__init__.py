"""Speculative decoding: who proposes drafts, and when."""
