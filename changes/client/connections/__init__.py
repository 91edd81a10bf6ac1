"""PostgreSQL connections for background work: limited in number, and never waited for endlessly."""

from changes.client.connections.pool import Lane, Pool
from changes.client.connections.silence import CLIENT_DEFAULTS, SERVER_KEEPALIVES

__all__ = ["CLIENT_DEFAULTS", "SERVER_KEEPALIVES", "Lane", "Pool"]
