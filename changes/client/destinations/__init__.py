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
from changes.client.transport import without_login

Target = str | os.PathLike[str] | Destination


class Driver(NamedTuple):
    # Also the name of the module here, and of the distribution's extra.
    extra: str
    class_name: str
    library: str


POSTGRESQL = Driver("postgresql", "PostgreSQL", "psycopg")
OPENSEARCH = Driver("opensearch", "OpenSearch", "opensearchpy")
DRIVERS = {
    "postgresql": POSTGRESQL,
    "postgres": POSTGRESQL,
    "opensearch+http": OPENSEARCH,
    "opensearch+https": OPENSEARCH,
}


def destination_of(target: Target) -> Destination:
    """Raises ClientError for bad text or a missing driver. It connects to nothing yet."""
    if isinstance(target, Destination):
        return target
    if not isinstance(target, str | os.PathLike):
        raise ClientError("A destination is a path, a URL or an instance of Destination.")
    if not isinstance(target, str) or not (scheme := _scheme(target)):
        if re.search(r"(^|\s)(password|dbname)\s*=|:[^/\\]*@", str(target)):
            raise ClientError("This destination looks like a login. Give a path, or a whole URL.")
        return SQLite(Path(target))
    if not (driver := DRIVERS.get(scheme)):
        schemes = ", ".join(f"{it}://" for it in DRIVERS)
        raise ClientError(f"{name_of(target)!r} is no destination. Use a path, or {schemes}.")
    try:
        module = import_module(f"{__name__}.{driver.extra}")
    except ModuleNotFoundError as error:
        if error.name != driver.library:
            raise
        raise ClientError(
            f"{driver.class_name} needs its driver: pip install 'feedsite-changes[{driver.extra}]'"
            f", or 'feedsite[{driver.extra}]' for the whole site."
        ) from None
    destination: Destination = getattr(module, driver.class_name)(target.strip())
    return destination


@contextmanager
def open_destination(target: Target) -> Iterator[Destination]:
    with closing(destination_of(target)) as destination:
        yield destination


def name_of(target: Target) -> str:
    """With no password, even if the text is a bad one. It needs no driver."""
    if not (isinstance(target, str) and _scheme(target)):
        return str(target)
    # libpq also takes passwords as parameters, and those may hold an @.
    address, _, query = target.strip().partition("?")
    if "@" in query and re.search(r"://[^/@]*:(?!\d+(/|$))[^@]*$", address):
        address, _, query = without_login(target.strip()).partition("?")
    tables = [it for it in query.split("&") if re.fullmatch(r"table=[^@]*", it)]
    return "?".join([without_login(address), *tables[:1]])


def _scheme(text: str) -> str:
    match = re.match(r"\s*([\w+.-]+)://", text)
    return match[1].lower() if match else ""
