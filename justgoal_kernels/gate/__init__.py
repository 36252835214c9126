"""The gate that admits kernels: static checks, compilation, parity, streams and sanitizer, timing."""

VERSION = 1  # raise it when the gate gets stricter: all evidence must then be refreshed


class Rejection(Exception):
    """A kernel failed a stage, for the reason given."""


def lacks_memory(reason: object) -> bool:
    """Whether an error, or its text, says that the GPU is full. cuBLAS has its own words for that."""
    return any(words in str(reason) for words in ("out of memory", "ALLOC_FAILED"))
