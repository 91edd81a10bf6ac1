"""A line for each request. A log record costs more than a shared read, so lines can share one."""

import asyncio
import logging

from changes.utils.chunks import chunks

logger = logging.getLogger(__name__)

# The outcome of a request that is being held.
WAITING = "waiting"
# A longer write to a pipe could be split by another worker's.
MOST_TOGETHER = 25
GATHER_SECONDS = 0.02


class Lines(list[str]):
    def __str__(self) -> str:
        return "\n".join(self)


class Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if not isinstance(record.msg, Lines):
            return super().format(record)
        text = super().format(record)
        start = text.removesuffix(record.message)
        return text.replace("\n", f"\n{start}")


def line(id: str, address: str, method: str, path: str, outcome: int | str, took: float) -> str:
    """Neither headers nor the query string are in it: a key could be in either."""
    return f"{id} {address} {method} {path[:300]!r} {outcome} {took * 1000:.1f}ms"


def write(*lines: str) -> None:
    logger.info(Lines(lines))


class Batch:
    """Gathers lines on the event loop, and writes them a moment later."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, line: str) -> None:
        if not self.lines:
            asyncio.get_running_loop().call_later(GATHER_SECONDS, self.flush)
        self.lines.append(line)

    def flush(self) -> None:
        lines, self.lines = self.lines, []
        for some in chunks(lines, MOST_TOGETHER):
            write(*some)
