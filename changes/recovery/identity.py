"""Distinguishes a database from its copies.

An identity is a digest of `SECRET_KEY` and of facts that a dump or a copied file does not keep. A
restore or a failover also changes the identity, and only a host's state can tell either of them
from a copy. With `CHANGES_IDENTITY`, the identity is a digest of that name alone.
"""

import logging
from collections.abc import Collection
from contextlib import suppress

import orjson
from django.conf import settings
from django.core import mail
from django.utils.crypto import salted_hmac

from changes.backends import backend
from changes.conf import conf
from changes.recovery import state
from changes.recovery.state import Store
from changes.utils.ids import digest
from changes.utils.log_throttle import once_a_minute

logger = logging.getLogger(__name__)

LOOK_SECONDS = 0.5
# Waits are counted in looks, so that neither a frozen process nor a clock step shortens them.
# During `SLACK_LOOKS`, a slow worker may still mark the identity that has just been replaced.
SLACK_LOOKS, WAIT_LOOKS = 2, 6


def present() -> str:
    return accepted()[0]


def accepted() -> list[str]:
    """The present identity, and then those from before a name or a new `SECRET_KEY` was set."""
    facts = repr(backend.catalog.identity())
    named = [digest("changes.identity", conf.IDENTITY)] if conf.IDENTITY else []
    return named + [
        salted_hmac("changes.identity", facts, key, algorithm="sha256").hexdigest()[:32]
        for key in (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS)
    ]


def is_test_run() -> bool:
    """Whether Django's test set-up has run. Test databases count as neither real nor copies."""
    return hasattr(mail, "outbox") and "testserver" in settings.ALLOWED_HOSTS


class Succession:
    """Uses the state to find the identities that the present one has replaced.

    Each identity has a marker there, which is touched at each look. The other identities have
    been replaced if none of their markers was touched since the present one was first seen.
    Otherwise two databases ran side by side, and this one may be a copy of the other, or of one
    that the other had replaced.
    """

    def __init__(self) -> None:
        self.identity, self.looks = "", 0
        # Each marker's stamp when the present identity was first seen.
        self.earlier: dict[str, int] = {}

    @property
    def is_waiting(self) -> bool:
        """Whether it is too soon to say that other identities belong to another database."""
        return 0 < self.looks <= WAIT_LOOKS

    def look(self, identities: list[str], stored: Collection[str]) -> set[str]:
        """Return the identities in `stored` that should now be changed to the present one.

        `identities` is what `accepted` gave. Call this every `LOOK_SECONDS` while any identity is
        stored, even with nothing to send.
        """
        identity, *fallbacks = identities
        if identity != self.identity:
            self.identity, self.looks = identity, 0
        found = set(fallbacks).intersection(stored)
        if conf.IDENTITY or not (store := state.store()):
            return found
        try:
            store.touch(marker := _marker(store, identity))
            if self.looks == SLACK_LOOKS:
                self.earlier = _at_first_sight(store, marker)
            self.looks += 1
            if not self.is_waiting:
                seen = {other for other in stored if _marker(store, other) in self.earlier}
                if seen and _stamps_of_others(store, marker) == self.earlier:
                    found |= seen
            for other in found:
                # If that identity returns, as an inode may, it must count as new.
                store.delete(_first_sight_of(_marker(store, other)))
        except OSError as error:
            self.looks = 0
            _warn(store, error)
        return found


def _marker(store: Store, identity: str) -> str:
    """An identity's marker. Its name depends on the store, so those of a copy are not used."""
    return f"{digest(identity, *store.place())}.identity"


def _first_sight_of(marker: str) -> str:
    return marker.replace(".identity", ".first")


def _stamps_of_others(store: Store, marker: str) -> dict[str, int]:
    return {name: stamp for name, stamp in store.stamps().items() if name != marker}


def _at_first_sight(store: Store, marker: str) -> dict[str, int]:
    """The other markers' stamps when `marker` was first seen. The first call saves them."""
    if (text := store.read(_first_sight_of(marker))) is not None:
        with suppress(ValueError, TypeError):
            return dict(orjson.loads(text))
        return {}
    stamps = _stamps_of_others(store, marker)
    # Ignore a failure: a full disk may have room for the empty marker, but not for this.
    with suppress(OSError):
        store.swap(_first_sight_of(marker), None, orjson.dumps(stamps))
    return stamps


@once_a_minute
def _warn(store: Store, error: OSError) -> None:
    logger.error("Cannot write to %s, so a failover will look like a copy: %s", store, error)
