"""A line for each request. A log record costs more than a shared read, so lines can share one."""

import asyncio
import logging
from collections.abc import Callable

from django.urls import ResolverMatch

from changes.utils.chunks import chunks
from feedsite.ops import metrics
from feedsite.web.log_format import Lines

logger = logging.getLogger(__name__)

# The outcome of a request that is being held.
WAITING = "waiting"
# A server may put a function under this key of a request's META, which then gets its line.
WRITER = "feedsite.log_writer"
# A longer write to a pipe could be split by another worker's.
MOST_TOGETHER = 25
GATHER_SECONDS = 0.02


def write_lines(*lines: str) -> None:
    logger.info(Lines(lines))


def record(
    id: str,
    address: str,
    method: str,
    path: str,
    match: ResolverMatch | None,
    outcome: int | str,
    took: float,
    *,
    cause_id: str | None = None,
    write: Callable[[str], None] = write_lines,
) -> None:
    """Log a request, and count it in the metrics. `cause_id` is where its failure is logged."""
    # Neither headers nor the query string are in the line: a key could be in either.
    line = f"{id} {address} {method} {path[:300]!r} {outcome} {took * 1000:.1f}ms"
    write(f"{line} as {cause_id}" if cause_id else line)
    route = match.route if match else "other"
    metrics.count_request("admin" if route.startswith("admin") else route, outcome, took)


class Batch:
    """Gathers lines on the event loop, and writes them a moment later."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, line: str) -> None:
        if not self.lines:
            asyncio.get_running_loop().call_later(GATHER_SECONDS, self.flush)
        self.lines.append(line)

    def writer_for_threads(self) -> Callable[[str], object]:
        loop = asyncio.get_running_loop()
        return lambda line: loop.call_soon_threadsafe(self.add, line)

    def flush(self) -> None:
        lines, self.lines = self.lines, []
        for some in chunks(lines, MOST_TOGETHER):
            write_lines(*some)
