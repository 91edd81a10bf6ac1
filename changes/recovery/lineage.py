"""Tells from the database alone that it has been loaded from a dump, copied or failed over.

Each epoch of all feeds records facts that none of these keeps.
"""

from changes.backends import backend
from changes.models import Epoch
from changes.recovery import identity
from changes.utils import sql

RECORDED = "SELECT lineage FROM changes_epoch WHERE feed = '' ORDER BY id DESC LIMIT 1"


def present() -> str:
    return " ".join(map(str, backend.catalog.lineage()))


def has_changed() -> bool:
    [(recorded,)] = sql.run(RECORDED)
    # One role may be allowed to read more of the facts than another.
    pairs = zip(recorded.split(), present().split(), strict=False)
    return any(then != now for then, now in pairs) and not identity.is_test_run()


def record_if_unknown() -> None:
    """For `migrate`, in a new or upgraded database."""
    Epoch.objects.filter(feed="", lineage="").update(lineage=present())
