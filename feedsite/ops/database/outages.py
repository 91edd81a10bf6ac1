from django.db import DatabaseError, InterfaceError, InternalError, OperationalError

# A table, column or function that is missing, as while a dump is loaded.
UNDEFINED = ("42P01", "42703", "42883")


def is_outage(error: BaseException) -> bool:
    """Whether the database is at fault, and not what was asked of it."""
    # The plain class is how SQLite reports a damaged file.
    if type(error) in (DatabaseError, InterfaceError, InternalError, OperationalError):
        return True
    return getattr(error.__cause__, "sqlstate", None) in UNDEFINED
