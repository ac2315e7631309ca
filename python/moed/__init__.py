"""Client for moed, the daemon that serves mixture-of-experts layers."""

from .client import Client, Result, Routing
from .errors import CheckpointMismatch, Error, Unavailable
from .loading import from_pretrained

__all__ = [
    "CheckpointMismatch",
    "Client",
    "Error",
    "Result",
    "Routing",
    "Unavailable",
    "from_pretrained",
]
