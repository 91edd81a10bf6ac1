import signal
import sys


def exit_on_signals() -> None:
    """Leave by an exception, so that drafts are removed and state is saved, with no traceback."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
