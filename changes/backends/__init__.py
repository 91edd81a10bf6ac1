"""One folder for each kind of database, named as Django's `vendor`. `base` says what each holds."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, cast

from django.db import connection
from django.utils.functional import SimpleLazyObject

if TYPE_CHECKING:
    from changes.backends.base import Backend


def is_supported(database: Any) -> bool:
    return _exists(database.vendor)


def backend_of(database: Any) -> "Backend":
    return cast("Backend", import_module(f"{__name__}.{database.vendor}").BACKEND)


@cache
def _exists(vendor: str) -> bool:
    return vendor.isidentifier() and find_spec(f"{__name__}.{vendor}") is not None


# That of the default database.
backend = cast("Backend", SimpleLazyObject(lambda: backend_of(connection)))
