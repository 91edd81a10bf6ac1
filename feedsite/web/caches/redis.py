"""Django's Redis cache, with a way to send many `add` or `incr` calls in one round trip."""

from collections.abc import Sequence
from typing import Any

from django.core.cache.backends import redis

from changes.utils import redis_client
from feedsite.web.caches.batching import Add, Incr

TIMEOUT = 0.25

# Each key has two arguments: its value, and its timeout in seconds or -1 for none.
ADD = """
local added = {}
for n, key in ipairs(KEYS) do
  added[n] = redis.call('SETNX', key, ARGV[2 * n - 1])
  if added[n] == 1 and ARGV[2 * n] ~= '-1' then redis.call('EXPIRE', key, ARGV[2 * n]) end
end
return added
"""
INCR = """
local totals = {}
for n, key in ipairs(KEYS) do
  totals[n] = redis.call('EXISTS', key) == 1 and redis.call('INCRBY', key, ARGV[n]) or 'missing'
end
return totals
"""


class RedisCache(redis.RedisCache):
    """Gives up quickly, since a request is waiting and another cache can count it."""

    def __init__(self, url: str, params: dict[str, Any]) -> None:
        self.client = redis_client.Client(url, TIMEOUT)
        self.serializer = redis.RedisSerializer()
        # One script counts many keys, and in a cluster this hash tag keeps them on one node.
        params = params | {"OPTIONS": self.client.options, "KEY_PREFIX": "{limits}"}
        # In a list, or Django would split it at a comma in the password.
        super().__init__([url], params)

    def add_many(self, calls: Sequence[Add]) -> list[bool]:
        keys, arguments = [], []
        for key, value, timeout, version in calls:
            seconds = self.get_backend_timeout(timeout)
            keys.append(self.make_key(key, version))
            arguments += [self.serializer.dumps(value), -1 if seconds is None else seconds]
        return [bool(added) for added in self._run(ADD, keys, arguments)]

    def incr_many(self, calls: Sequence[Incr]) -> list[int | None]:
        keys = [self.make_key(key, version) for key, _, version in calls]
        totals = self._run(INCR, keys, [delta for _, delta, _ in calls])
        return [total if isinstance(total, int) else None for total in totals]

    def _run(self, script: str, keys: list[str], arguments: list[Any]) -> Any:
        return self.client.call("eval", script, len(keys), *keys, *arguments)
