from notes.admin import accounts, notes, reports  # noqa: F401
