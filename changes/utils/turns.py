import threading
from collections.abc import Callable


class Turns:
    """Threads that want a job done share the next run of it to start, never one under way."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.started = self.finished = 0

    def run(self, job: Callable[[], object], patience: float) -> None:
        """Returns after that run, or after waiting so long for others."""
        with self.changed:
            wanted = self.started + 1

            def is_done_or_free() -> bool:
                return self.finished >= wanted or self.started == self.finished

            if not self.changed.wait_for(is_done_or_free, patience) or self.finished >= wanted:
                return
            self.started += 1
        try:
            job()
        finally:
            with self.changed:
                self.finished += 1
                self.changed.notify_all()
