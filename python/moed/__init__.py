"""Client for moed, the daemon that serves mixture-of-experts layers."""

from .client import Client, Result, Routing
from .errors import CheckpointMismatch, Error, Unavailable
from .loading import from_pretrained
from .study import Record, exclude, record

__all__ = [
    "CheckpointMismatch",
    "Client",
    "Error",
    "Record",
    "Result",
    "Routing",
    "Unavailable",
    "exclude",
    "from_pretrained",
    "record",
]
