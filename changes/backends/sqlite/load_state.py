"""A SQLite database is restored by replacing its file, so it is never seen half loaded."""

IS_WHOLE = "true"


def is_under_way() -> bool:
    return False


is_loading = is_subscriber = is_under_way


def mark_whole() -> None:
    """Does nothing, since `IS_WHOLE` is a constant."""


def last_load() -> int | None:
    return None
