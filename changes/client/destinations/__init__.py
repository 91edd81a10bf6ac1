"""Turns a destination's text into an object."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from changes.client.destinations.base import Destination
from changes.client.destinations.sqlite import SQLite
from changes.client.errors import ClientError
from changes.client.urls import without_login

Target = str | os.PathLike[str] | Destination
# Finds a login in a malformed URL or in libpq's settings, which would otherwise pass as a path.
LOGIN = re.compile(r"(^|[\s?&])(password|dbname)\s*=|:[^/\\]*@")


class Driver(NamedTuple):
    module: str
    class_name: str
    # The library that `module` imports, and its name for pip.
    library: str
    requirement: str


POSTGRESQL = Driver("postgresql", "PostgreSQL", "psycopg", "psycopg[binary]")
OPENSEARCH = Driver("opensearch", "OpenSearch", "opensearchpy", "opensearch-py")
DRIVERS = {
    "postgresql": POSTGRESQL,
    "postgres": POSTGRESQL,
    "opensearch+http": OPENSEARCH,
    "opensearch+https": OPENSEARCH,
}


def destination_of(target: Target) -> Destination:
    """Build a destination without connecting. Raises ClientError for bad text or no driver."""
    if isinstance(target, Destination):
        return target
    if not isinstance(target, str | os.PathLike):
        raise ClientError("A destination is a path, a URL or an instance of Destination.")
    if not isinstance(target, str) or not (scheme := _scheme(target)):
        if LOGIN.search(str(target)):
            raise ClientError("This destination looks like a login. Give a path, or a whole URL.")
        return SQLite(Path(target))
    if not (driver := DRIVERS.get(scheme)):
        schemes = ", ".join(f"{it}://" for it in DRIVERS)
        raise ClientError(f"{name_of(target)!r} is no destination. Use a path, or {schemes}.")
    if _has_unclear_login(target):
        raise ClientError(
            "In the destination, percent-encode the password's @, /, ? and #, and each later @."
        )
    try:
        module = import_module(f"{__name__}.{driver.module}")
    except ImportError as error:
        if error.name != driver.library:
            raise ClientError(
                f"{driver.requirement} cannot be imported: {error}. If your project has a module or"
                f" an app named {error.name!r}, it hides the library of that name. Rename it, or"
                " move it into a package."
            ) from error
        raise ClientError(
            f"{driver.class_name} needs its driver: pip install '{driver.requirement}'"
        ) from None
    destination: Destination = getattr(module, driver.class_name)(target.strip())
    return destination


@contextmanager
def open_destination(target: Target) -> Iterator[Destination]:
    with closing(destination_of(target)) as destination:
        yield destination


def name_of(target: Target) -> str:
    """A destination's name with no password, even if the text is malformed. Needs no driver."""
    if not (isinstance(target, str) and _scheme(target)):
        return "..." if LOGIN.search(str(target)) else str(target)
    if _has_unclear_login(target):
        return f"{_scheme(target)}://..."
    # Keep only the table parameter, since libpq also takes passwords as parameters.
    address, _, query = target.strip().partition("?")
    tables = [it for it in query.split("&") if it.startswith("table=")]
    return "?".join([without_login(address), *tables[:1]])


def _has_unclear_login(text: str) -> bool:
    """Whether part of the password could be taken for a host or a path, and so be shown."""
    return bool(re.search(r"[@/?#].*@", text.partition("://")[2], re.DOTALL))


def _scheme(text: str) -> str:
    match = re.match(r"\s*([\w+.-]+)://", text)
    return match[1].lower() if match else ""
