import time
from collections.abc import Iterator
from typing import Any

from changes.recovery.state.base import Store, Unreachable
from changes.utils import redis_client

TIMEOUT_SECONDS = 0.5
# After a failure, calls fail at once for this long, so that a silent server delays few of them.
REST_SECONDS = 2.0

SWAP = """if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
    redis.call('SET', KEYS[1], ARGV[2]) return 1"""
# It differs after a restart or a failover of Redis, either of which may lose the latest writes.
RUN_ID = """local info = redis.pcall('INFO', 'server')
    local run_id = type(info) == 'string' and string.match(info, 'run_id:(%x+)') or 'unknown'"""
IS_UP_TO_DATE = f"{RUN_ID} return redis.call('GET', KEYS[1]) == run_id"
MARK_UP_TO_DATE = f"{RUN_ID} return redis.call('SET', KEYS[1], run_id, unpack(ARGV))"


class RedisStore(Store):
    """A string for each text, and one hash for the markers."""

    def __init__(self, url: str, namespace: str) -> None:
        self.client = redis_client.Client(url, TIMEOUT_SECONDS)
        self.prefix = f"{{changes:{namespace}}}:"
        self.failure, self.resting_until = "", 0.0

    def __str__(self) -> str:
        return "the Redis server of CHANGES_STATE_URL"

    def place(self) -> list[object]:
        return self.client.address

    def read(self, name: str) -> bytes | None:
        text: bytes | None = self._call("get", self.prefix + name)
        return text

    def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        return bool(self._call("eval", SWAP, 1, self.prefix + name, old or b"", new))

    def delete(self, name: str) -> None:
        self._call("delete", self.prefix + name)

    def append(self, name: str, text: bytes) -> None:
        self._call("append", self.prefix + name, text)

    def size(self, name: str) -> int:
        return int(self._call("strlen", self.prefix + name))

    def lines(self, name: str, start: int = 0) -> Iterator[bytes]:
        yield from self._call("getrange", self.prefix + name, start, -1).splitlines()

    def touch(self, marker: str) -> None:
        self._call("hset", self.prefix + "markers", marker, time.time_ns())

    def stamps(self) -> dict[str, int]:
        found = self._call("hgetall", self.prefix + "markers")
        return {name.decode(): int(stamp) for name, stamp in found.items()}

    def is_up_to_date(self) -> bool:
        return bool(self._call("eval", IS_UP_TO_DATE, 1, self.prefix + "up-to-date"))

    def mark_up_to_date(self, seconds: float | None) -> None:
        expiry = () if seconds is None else ("PX", round(seconds * 1000))
        self._call("eval", MARK_UP_TO_DATE, 1, self.prefix + "up-to-date", *expiry)

    def _call(self, command: str, *arguments: Any) -> Any:
        if time.monotonic() >= self.resting_until:
            try:
                return self.client.call(command, *arguments)
            except redis_client.ERRORS as error:
                self.failure, self.resting_until = str(error), time.monotonic() + REST_SECONDS
        raise Unreachable(self.failure)
