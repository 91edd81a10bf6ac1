"""`wait` and `stream` for a project's own ASGI server."""

from typing import Any


def with_waiting(application: Any, *, most_waiters: int = 5000) -> Any:
    """Wrap an ASGI application. Past `most_waiters` in a process, readers are answered at once."""
    # Imported late, so that a project can import this module before Django is set up.
    from changes.views.asgi_wrapper import Waiting

    return Waiting(application, most_waiters)
