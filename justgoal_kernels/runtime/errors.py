"""The exceptions that this library defines."""


class KernelError(RuntimeError):
    """A kernel could not be traced, compiled, loaded or launched."""


class FallbackError(RuntimeError):
    """A call inside `strict()` would have gone to torch."""


class Postponed(Exception):
    """No kernel can be loaded just now. This call goes to torch, and the next asks again."""


class UsageError(ValueError):
    """A command, a setting or a stored file is wrong in a way that the user can mend."""


class WriteError(OSError, UsageError):
    """A file could not be written or locked."""

    action = "write"

    def __str__(self) -> str:
        return f"cannot {self.action} {self.filename}: {self.strerror}"


class LockError(WriteError):
    action = "lock"


def lacks_memory(reason: object) -> bool:
    """Whether an error, or its text, says that memory ran out. The driver and cuBLAS have their own words for that."""
    words = ("out of memory", "OUT_OF_MEMORY", "ALLOC_FAILED", "MemoryError", "Cannot allocate memory")
    return isinstance(reason, MemoryError) or any(each in str(reason) for each in words)
