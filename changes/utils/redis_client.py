"""Reaches a Redis server or cluster through one URL, and gives up quickly."""

from typing import Any

from redis import Redis, RedisCluster
from redis.backoff import NoBackoff
from redis.exceptions import MovedError, RedisClusterException, RedisError
from redis.retry import Retry

ERRORS = (RedisError, RedisClusterException)


class Client:
    """The keys of one command must share a hash tag, as in `{name}:key`."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url = url
        self.options: dict[str, Any] = {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "retry": Retry(NoBackoff(), 0),
        }
        self.server: Any = Redis.from_url(url, **self.options)
        settings = self.server.connection_pool.connection_kwargs
        self.address: list[object] = [settings.get(it) for it in ("host", "port", "path", "db")]

    def call(self, command: str, *arguments: Any) -> Any:
        try:
            return getattr(self.server, command)(*arguments)
        except MovedError:
            # The server is one node of a cluster, and another has the key.
            self.server = RedisCluster.from_url(self.url, **self.options)
            return getattr(self.server, command)(*arguments)
