"""Counts the long polls and streams that a worker holds, for each address and in all."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings

from changes.errors import RetryLater
from changes.views.watcher import MAX_WAIT
from feedsite.ops import metrics
from feedsite.ops.server import garbage

RETRY_SECONDS = 10


class WaiterLimits:
    def __init__(self, most: int) -> None:
        self.most, self.total = most, 0
        # By address and request id: when each wait ends at the latest.
        self.deadlines: dict[str, dict[str, float]] = {}

    @contextmanager
    def admit(self, address: str, request_id: str, seconds: float) -> Iterator[None]:
        taken = self.deadlines.get(address, {})
        if len(taken) >= settings.WAITERS_PER_ADDRESS and settings.RATELIMIT_ENABLE:
            message = f"This address has {len(taken)} requests waiting already."
            soonest = max(1, math.ceil(min(min(taken.values()) - time.monotonic(), MAX_WAIT)))
            raise RetryLater(message, code="rate_limited", status=429, seconds=soonest)
        if self.total >= self.most:
            message = "The server cannot hold more waiting requests. Poll for now."
            raise RetryLater(message, code="unavailable", status=503, seconds=RETRY_SECONDS)
        self.deadlines.setdefault(address, taken)[request_id] = time.monotonic() + seconds
        self.add(1)
        try:
            yield
        finally:
            self.add(-1)
            del taken[request_id]
            if not taken:
                del self.deadlines[address]

    def add(self, change: int) -> None:
        self.total += change
        metrics.count_waiters(self.total)
        garbage.allow_for(self.total)
