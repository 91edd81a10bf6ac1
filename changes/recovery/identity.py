"""Distinguishes a database from its copies.

An identity is a digest of `SECRET_KEY` and of facts that a dump or a copied file does not keep. A
restore or a failover also changes the identity, and only a host's state folder can tell either of
them from a copy.
"""

import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import orjson
from django.conf import settings
from django.core import mail
from django.utils.crypto import salted_hmac

from changes.backends import backend
from changes.client.files import place_of, replacing
from changes.conf import conf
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
    """The present identity, and then the same under each of `SECRET_KEY_FALLBACKS`."""
    facts = repr(backend.catalog.identity())
    return [
        salted_hmac("changes.identity", facts, key, algorithm="sha256").hexdigest()[:32]
        for key in (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS)
    ]


def is_test_run() -> bool:
    """Whether Django's test set-up has run. Test databases count as neither real nor copies."""
    return hasattr(mail, "outbox") and "testserver" in settings.ALLOWED_HOSTS


class Succession:
    """Uses the state folder to find the identities that the present one has replaced.

    Each identity has a marker file there, which is touched at each look. The other identities have
    been replaced if none of their markers was touched since the present one was first seen.
    Otherwise two databases ran side by side, and this one may be a copy of the other, or of one
    that the other had replaced.
    """

    def __init__(self) -> None:
        self.identity, self.looks = "", 0
        # Each marker's mtime when the present identity was first seen. Compared only for equality.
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
        if not conf.STATE_DIR:
            return found
        try:
            self._mark()
            if not self.is_waiting:
                seen = {other for other in stored if _marker(other).name in self.earlier}
                if seen and _times_of_others(_marker(identity)) == self.earlier:
                    found |= seen
            for other in found:
                # If that identity returns, as an inode may, it must count as new.
                _marker(other).with_suffix(".first").unlink(missing_ok=True)
        except OSError as error:
            self.looks = 0
            _warn(error)
        return found

    def _mark(self) -> None:
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        marker = _marker(self.identity)
        marker.touch(mode=0o600)
        if self.looks == SLACK_LOOKS:
            self.earlier = _at_first_sight(marker)
        self.looks += 1


def _folder() -> Path:
    assert conf.STATE_DIR
    return Path(conf.STATE_DIR)


def _marker(identity: str) -> Path:
    """An identity's marker. Its name depends on the folder, so a copied folder's are not used."""
    return _folder() / f"{digest(identity, *place_of(_folder()))}.identity"


def _times_of_others(marker: Path) -> dict[str, int]:
    others = set(marker.parent.glob("*.identity")) - {marker}
    return {other.name: other.stat().st_mtime_ns for other in others}


def _at_first_sight(marker: Path) -> dict[str, int]:
    """The other markers' mtimes when `marker` was first seen. The first call saves them."""
    path = marker.with_suffix(".first")
    try:
        return dict(orjson.loads(path.read_bytes()))
    except (ValueError, TypeError):
        return {}
    except FileNotFoundError:
        times = _times_of_others(marker)
    # Ignore a failure: a full disk may have room for the empty marker, but not for this file.
    with suppress(OSError), replacing(path) as draft:
        draft.write_bytes(orjson.dumps(times))
    return times


@once_a_minute
def _warn(error: OSError) -> None:
    logger.error("Cannot write to the state folder, so a failover will look like a copy: %s", error)
