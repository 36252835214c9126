"""The exceptions that this library defines."""


class KernelError(RuntimeError):
    """A kernel could not be traced, compiled, loaded or launched."""


class FallbackError(RuntimeError):
    """A call inside `strict()` would have gone to torch."""


class UsageError(ValueError):
    """A command, a setting or a stored file is wrong in a way that the user can mend."""


class WriteError(OSError, UsageError):
    """A file could not be written or locked."""

    action = "write"

    def __str__(self) -> str:
        return f"cannot {self.action} {self.filename}: {self.strerror}"


class LockError(WriteError):
    action = "lock"
