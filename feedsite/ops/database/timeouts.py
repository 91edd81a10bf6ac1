"""How long this process waits for the database. A command waits as long as it takes."""

SERVING_SECONDS = 4

seconds: int | None = None


def enable() -> None:
    """For a process that serves: a statement that takes too long fails, and frees its thread."""
    global seconds
    seconds = SERVING_SECONDS
