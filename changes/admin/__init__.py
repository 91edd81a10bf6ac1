from changes.admin import epochs, events, held, subscriptions  # noqa: F401
