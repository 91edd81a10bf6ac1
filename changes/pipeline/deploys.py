"""Decides which code may describe a feed's writes, while two releases of a project are running.

One version of the code is in charge of each feed. Any other leaves the feed's writes in the outbox.
"""

import logging
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import NamedTuple

from django.db import DatabaseError

from changes.capture.outbox import Write
from changes.capture.tables import captures, declared_captures, form_of
from changes.feeds import Feed, Source
from changes.models import Cause, Head, HeldRecord, Rewrite
from changes.pipeline import holds
from changes.pipeline.answers import code_in
from changes.utils import sql
from changes.utils.ids import digest
from changes.utils.times import SECOND

logger = logging.getLogger(__name__)

# Earlier code takes over if the code in charge does not check in within `GONE_AFTER`, or within
# `ROLL_OUT` of its `migrate`, which may run well before the roll-out.
GONE_AFTER, ROLL_OUT = 60 * SECOND, 600 * SECOND
MOST_SEEN = 100


class Outdated(DatabaseError):
    """Other code is in charge of the feed."""


class Code(NamedTuple):
    """Digests of a feed as this process declares it."""

    whole: str
    declaration: str
    # Each describe function's digest, by source name.
    functions: dict[str, str]


@dataclass
class Deploy:
    """Stored in `Head.deploy`."""

    # The `Code.declaration` that `migrate` installed.
    declaration: str = ""
    # The `Code.functions` of the code in charge.
    functions: dict[str, str] = field(default_factory=dict)
    # Each `Code.whole` that has been in charge, the newest last.
    seen: list[str] = field(default_factory=list)
    # When each code in `seen` was last replaced.
    until: dict[str, int] = field(default_factory=dict)


def code_of(feed: Feed) -> Code:
    return _code(tuple(feed.sources), tuple(feed.scopes), feed.snapshot)


@cache
def _code(sources: tuple[Source, ...], scopes: tuple[str, ...], snapshot: bool) -> Code:
    forms = [
        (it.name, form_of(it), [(bool(c.compared), c.copies_old) for c in tables])
        for it in sources
        for tables in [declared_captures(it).values()]
    ]
    declaration = digest(sorted(forms), snapshot)
    functions = {source.name: source.function_digest for source in sources}
    return Code(digest(declaration, sorted(functions.items())), declaration, functions)


def is_in_charge(feed: Feed, code: str) -> bool:
    """Whether this code is in charge, given `Head.code`, which is empty before any `migrate`."""
    return code in ("", code_of(feed).whole)


def is_settled(head: Head, feed: Feed, clock: int) -> bool:
    """Whether this code is in charge, and no `migrate` is running."""
    return head.is_migrated(clock) and is_in_charge(feed, head.code)


def has_its_declaration(head: Head, feed: Feed) -> bool:
    """Whether `migrate` has installed this code's columns and declaration, or none yet."""
    return _deploy(head).declaration in ("", code_of(feed).declaration)


def why_outdated(head: Head, feed: Feed) -> str | None:
    """Why this code may not take charge. None if it is in charge, or newer than the code in use."""
    deploy, code = _deploy(head), code_of(feed)
    if is_in_charge(feed, head.code):
        return None
    if not has_its_declaration(head, feed):
        return (
            "migrate installed other columns or another declaration than this code has. "
            "Start the code that has them, or run manage.py migrate with this code."
        )
    if code.whole in deploy.seen[: deploy.seen.index(head.code)]:
        return (
            "A newer function than this code's is in charge. This code takes over when that has "
            "gone, or at once if you run manage.py migrate with it."
        )
    return None


def without_earlier_descriptions(feed: Feed, writes: list[Write]) -> list[Write]:
    """Discard descriptions that earlier code's signals made, so that this code makes its own.

    A description stays if the write has no usable image and its code was in charge at the time. The
    stored record is then compared afterwards.
    """
    codes = {code_in(write.described) for write in writes if write.described} - {
        code_of(feed).whole
    }
    if not codes:
        return writes
    deploy = _deploy(Head.objects.get(feed=feed.name))
    hashes = {source.name: captures(source)[""].schema_hash for source in feed.sources}
    found = []
    for write in writes:
        code, has_image = code_in(write.described), write.schema_hash == hashes.get(write.source)
        if code not in codes or code not in deploy.until:
            found.append(write)
        elif not has_image and write.written < deploy.until[code]:
            found.append(write._replace(unsure=True))
        else:
            found.append(write._replace(described=""))
    return found


def first_values(feed: Feed) -> dict[str, object]:
    """Those of a new head that this code is in charge of."""
    code = code_of(feed)
    deploy = Deploy(code.declaration, code.functions, [code.whole])
    return {"code": code.whole, "deploy": asdict(deploy)}


def prolong_roll_out() -> None:
    """Put off a takeover by earlier code, while a `migrate` that has taken charge still runs."""
    Head.objects.filter(yield_at__isnull=False).update(yield_at=sql.clock() + ROLL_OUT)


# The functions below expect the caller to have locked the head.


def take_over(feed: Feed) -> None:
    """Put this code in charge. Raises Outdated unless it is newer than the code in charge."""
    if reason := why_outdated(head := Head.objects.get(feed=feed.name), feed):
        raise Outdated(reason)
    # Setting `yield_at` makes this code's next reader check in, which starts the repair.
    _put_in_charge(head, feed, yield_at=sql.clock() + GONE_AFTER)


def install(head: Head, feed: Feed) -> None:
    """For `migrate`: put this code in charge, and record it as the newest."""
    deploy, code = _deploy(head), code_of(feed)
    if deploy.seen[-1:] != [code.whole] or head.code != code.whole:
        deploy.seen = [it for it in deploy.seen if it != code.whole]
        head.deploy = asdict(deploy)
        _put_in_charge(head, feed, yield_at=sql.clock() + ROLL_OUT if head.code else None)


def check_in(feed: Feed) -> bool:
    """Record that this code is running, and take over if its turn has come. True if in charge."""
    head, now = Head.objects.get(feed=feed.name), sql.clock()
    stored = Head.objects.filter(feed=feed.name)
    if is_in_charge(feed, head.code):
        stored.filter(yield_at__isnull=False).update(yield_at=None)
        return True
    if not has_its_declaration(head, feed):
        return False
    if why_outdated(head, feed):
        # A `yield_at` too far ahead means that the clock has been set back, so set it again.
        if head.yield_at is None or head.yield_at > now + ROLL_OUT:
            stored.update(yield_at=now + GONE_AFTER)
            return False
        if now < head.yield_at:
            return False
    _put_in_charge(head, feed, yield_at=None)
    return True


def _put_in_charge(head: Head, feed: Feed, *, yield_at: int | None) -> None:
    before, code = _deploy(head), code_of(feed)
    for source in feed.sources:
        has_changed = before.functions.get(source.name) not in (None, source.function_digest)
        # Skip a pruned append_only source: its events are fixed, and a repair starts an epoch.
        if has_changed and not (source.append_only and head.pruned):
            logger.warning("The feed %s has another function for %s.", feed.name, source.name)
            Rewrite.note(source.label, feed.name)
    seen = before.seen if code.whole in before.seen else [*before.seen, code.whole][-MOST_SEEN:]
    until = {it: at for it, at in (before.until | {head.code: sql.clock()}).items() if it in seen}
    deploy = asdict(Deploy(code.declaration, code.functions, seen, until))
    Head.objects.filter(feed=feed.name).update(code=code.whole, deploy=deploy, yield_at=yield_at)
    held = HeldRecord.objects.filter(feed=feed.name)
    held.update(retry_at=sql.clock(), timeouts=0)
    # Give slow records another chance, since the new function may be quick.
    held.filter(cause=Cause.SLOW).update(cause=Cause.NOT_QUICK)
    holds.schedule(feed.name)


def _deploy(head: Head) -> Deploy:
    return Deploy(**head.deploy or {})
