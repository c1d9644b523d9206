"""The operations of a step: each picks its kernel, the stock operation or the reference, and says what it
cannot take.
"""
