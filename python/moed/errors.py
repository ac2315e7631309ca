class Error(Exception):
    """A failed call. If the server answered, this has its message and its HTTP status."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Unavailable(Error):
    """The server stayed unreachable or busy through every retry."""


class CheckpointMismatch(Error):
    """The server's layer is not the caller's: it has other weights or settings, or has changed."""
