"""The gate that admits kernels: static checks, compilation, parity, streams, stress and sanitizer, timing."""

VERSION = 1  # raise it when the gate gets stricter: all evidence must then be refreshed


class Rejection(Exception):
    """A kernel failed a stage, for the reason given."""
