"""A handler may be a task of Celery's or of Django's. Neither library is imported."""

from typing import Any

# The names of the errors with which those libraries say that their broker is down.
OUTAGES = ("OperationalError", "ConnectionError", "TimeoutError")


def is_task(target: object) -> bool:
    return _is_celerys(target) or hasattr(target, "enqueue")


def name_of(task: Any) -> str:
    return str(task.name if _is_celerys(task) else task.module_path)


def enqueue(task: Any, event: dict[str, Any]) -> None:
    """At once, and not on commit: a crash after the commit would lose the event."""
    if _is_celerys(task):
        task.delay(event)
    else:
        task.enqueue(event)


def is_outage(error: BaseException | None) -> bool:
    return any(it.__name__ in OUTAGES for it in type(error).__mro__)


def _is_celerys(target: object) -> bool:
    # By its class, since reading an attribute of a lazy task would set its app up too early.
    return any(
        it.__name__ in ("Proxy", "Task") and _is_of_celery(it) for it in type(target).__mro__
    )


def _is_of_celery(kind: type) -> bool:
    return "'celery." in repr(kind)
