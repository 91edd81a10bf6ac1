import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Coalescer(Generic[T, R]):
    """Threads that bring work during one run of a job share the next run, as in a group commit."""

    def __init__(self, job: Callable[[list[T]], Sequence[R | Exception]], delay: float = 0) -> None:
        """The job gives a result, or an error to raise, for each item.

        Like PostgreSQL's commit_delay, a run waits up to `delay` seconds for as many items as were
        there when the last one ended. So work that comes one item at a time does not wait.
        """
        self.job, self.delay = job, delay
        self.changed = threading.Condition()
        self.queue: dict[Future[R], T] = {}
        self.running = False
        self.expected = 0

    def run(self, item: T, timeout: float | None = None) -> R:
        """Raises TimeoutError if the item has waited so long, and is then left undone."""
        mine: Future[R] = Future()
        with self.changed:
            self.queue[mine] = item
            if len(self.queue) == self.expected:
                self.changed.notify_all()
            if not self.changed.wait_for(lambda: mine.done() or not self.running, timeout):
                if mine in self.queue:
                    del self.queue[mine]
                    raise TimeoutError
                self.changed.wait_for(mine.done)
            if mine.done():
                return mine.result()
            self.running = True
            if self.delay:
                self.changed.wait_for(lambda: len(self.queue) >= self.expected, self.delay)
            taken, self.queue, self.expected = self.queue, {}, 0
        try:
            results = self.job(list(taken.values()))
        except BaseException as error:
            results = [error] * len(taken)  # type: ignore[list-item]
        with self.changed:
            for future, result in zip(taken, results, strict=True):
                if isinstance(result, BaseException):
                    future.set_exception(result)
                else:
                    future.set_result(result)
            self.running, self.expected = False, len(taken) + len(self.queue)
            self.changed.notify_all()
        return mine.result()
