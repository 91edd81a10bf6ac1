"""A line for each request. A crowd's are one log record, which costs more than a poll."""

import logging

logger = logging.getLogger(__name__)

# The outcome of a request that is being held.
WAITING = "waiting"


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
