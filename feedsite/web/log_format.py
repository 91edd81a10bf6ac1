"""Lets one log record hold several lines, each with the time and level before it."""

import logging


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
