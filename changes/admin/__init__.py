from changes.admin import epochs, events  # noqa: F401
