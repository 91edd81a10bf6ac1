import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Coalescer(Generic[T, R]):
    """Threads that bring work during one run of a job share the next run, as in a group commit."""

    def __init__(self, job: Callable[[list[T]], Sequence[R | Exception]]) -> None:
        """The job gives a result, or an error to raise, for each item."""
        self.job = job
        self.changed = threading.Condition()
        self.queue: dict[Future[R], T] = {}
        self.running = False

    def run(self, item: T, timeout: float | None = None) -> R:
        """Raises TimeoutError if the item has waited so long, and is then left undone."""
        mine: Future[R] = Future()
        with self.changed:
            self.queue[mine] = item
            if not self.changed.wait_for(lambda: mine.done() or not self.running, timeout):
                if mine in self.queue:
                    del self.queue[mine]
                    raise TimeoutError
                self.changed.wait_for(mine.done)
            if mine.done():
                return mine.result()
            taken, self.queue, self.running = self.queue, {}, True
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
            self.running = False
            self.changed.notify_all()
        return mine.result()
