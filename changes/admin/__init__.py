from changes.admin import epochs, events, held  # noqa: F401
