"""Comparisons with peers. Not installed; run from a checkout."""
