"""What the server refuses. An error over a limit names it as the command line does."""

from dataclasses import dataclass, fields

from ..core.errors import InvalidInputError


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_message_bytes: int = 2**27
    """The size of one gRPC or WebSocket message."""
    max_request_rows: int = 65_536
    """Rows in one request."""
    max_batch_rows: int = 4096
    """Rows merged into one forward pass. A larger request runs alone."""
    max_queue_rows: int = 65_536
    """Rows that a model has accepted and not yet answered."""
    max_queue_bytes: int = 2**30
    """The size of those rows' observations."""
    max_episodes: int = 2**20
    """Live episodes, over all models."""
    max_state_bytes: int = 2**32
    """The size of those episodes' state."""
    max_routes: int = 65_536
    """Open routes."""
    idle_expiry_s: float = 3600.0
    """An episode or route that goes unused for this long may be dropped."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if not getattr(self, field.name) > 0:
                raise InvalidInputError(f"{field.name.replace('_', '-')} must be above 0")
        if self.max_message_bytes >= 2**31:
            raise InvalidInputError("max-message-bytes must be under 2 GiB, which is gRPC's limit")
