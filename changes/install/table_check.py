"""Finds tables that changed without firing a trigger, and repairs their sources."""

from changes.backends import backend
from changes.install import noticed_triggers
from changes.install.trigger_setup import put_back_triggers
from changes.log.rewrites import repair_noted
from changes.utils import catalog_cache


def heal() -> None:
    check_tables()
    repair_noted()


def check_tables() -> None:
    """Install missing triggers, and note each source that may have missed writes."""
    # Wait for a dump to finish loading: it creates its own triggers, last of all.
    if not backend.load_state.is_under_way():
        with catalog_cache.in_use():
            put_back_triggers()
        noticed_triggers.follow_all()
