"""Numbers feeds in background threads, so that the runner's event loop is not blocked."""

from concurrent.futures import Future, wait

from changes.feeds import Feed
from changes.log import reading
from changes.log.reading import Page
from changes.utils.threads import DatabaseThread

# How long a scan waits for a feed's batch to be numbered.
NUMBERING_SECONDS = 0.05


class Numbering:
    """Numbers each feed on a thread of its own, so that a slow feed delays no other."""

    def __init__(self) -> None:
        self.threads: dict[str, DatabaseThread] = {}
        self.batches: dict[str, Future[Page]] = {}

    def catch_up(self, feed: Feed) -> Page:
        """Like `reading.catch_up`, but it leaves a slow batch running."""
        page, last = reading.peek(feed), self.batches.get(feed.name)
        if not (page.backlog or page.needs_attention) or (last and not last.done()):
            return page
        if feed.name not in self.threads:
            self.threads[feed.name] = DatabaseThread(f"numbering {feed.name}")
        batch = self.threads[feed.name].submit(reading.catch_up, feed, page)
        self.batches[feed.name] = batch
        return batch.result() if wait([batch], NUMBERING_SECONDS).done else page
