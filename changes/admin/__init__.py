from changes.admin import dashboard, epochs, events, failed, held, subscriptions  # noqa: F401
from changes.admin.history import HistoryMixin

__all__ = ["HistoryMixin"]
