from changes.admin import epochs, events, held, subscriptions  # noqa: F401
from changes.admin.history import HistoryMixin

__all__ = ["HistoryMixin"]
