"""Launchers for csrc, and the Triton kernels of the stock step. `reference` has a plain torch twin of each.

A launcher trusts its arguments; `ops` checks them. `chained=True` says that the launch is part of our own
step, where every earlier writer is known.
"""
