"""Numbers feeds in background threads, so that the runner's event loop is not blocked."""

from concurrent.futures import Future, wait

from changes.log import ends, numbering, reading
from changes.log.cursors import Cursor
from changes.log.ends import End
from changes.utils.threads import DatabaseThread

# How long a scan waits for a feed's batch to be numbered.
NUMBERING_SECONDS = 0.05


class Numbering:
    """Numbers each feed on a thread of its own, so that a slow feed delays no other."""

    def __init__(self) -> None:
        self.threads: dict[str, DatabaseThread] = {}
        self.batches: dict[str, Future[Cursor]] = {}

    def catch_up(self, end: End) -> Cursor:
        """The head after a batch has been numbered. A slow batch is left running."""
        name = end.feed.name
        last = self.batches.get(name)
        if not (end.backlog or end.needs_attention) or (last and not last.done()):
            return end.cursor
        if name not in self.threads:
            self.threads[name] = DatabaseThread(f"numbering {name}")
        self.batches[name] = batch = self.threads[name].submit(_catch_up, end)
        return batch.result() if wait([batch], NUMBERING_SECONDS).done else end.cursor


def _catch_up(end: End) -> Cursor:
    ends.attend_to(end, numbering.READER_TIMEOUT)
    return reading.peek(end.feed).end
