"""What `feed.subscribe` and `feed.mirror` declare. A mistake is refused at start-up."""

import inspect
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from django.core.exceptions import ImproperlyConfigured

from changes.errors import Refusal
from changes.feeds import Feed
from changes.utils.ids import digest
from changes.utils.text import one_line

if TYPE_CHECKING:
    from changes.client import Destination

FUNCTION, MIRROR = "function", "mirror"
STARTS = ("now", "start", "snapshot")
LARGEST_BATCH = 10_000
# Events per mirror page. This is clearly faster than an HTTP reader's 500.
MIRROR_BATCH = 2000
WEBHOOK_PREFIX = "whk"
NOT_PLAIN = "It needs a plain function, with no async and no yield."

Function = Callable[[list[dict[str, Any]]], object]

declared: dict[str, "Declaration"] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Declaration:
    name: str
    kind: str
    feed: Feed
    # Both are empty for the whole feed.
    scope: str
    scope_value: str
    start: str
    batch: int
    # The function, or the destination as it was given, which may hold a password.
    target: Any
    destination: "Destination | None" = None
    # Only one thread at a time may use a destination.
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def destination_name(self) -> str:
        return "" if self.destination is None else str(self.destination)

    @property
    def digest(self) -> str:
        """A digest of what the cursor depends on: not the function, `start` or `batch`."""
        where = (self.feed.name, self.scope, self.scope_value, self.destination_name)
        return digest(self.name, self.kind, *where)


def subscribe(
    feed: Feed, name: str, start: str, scope: Mapping[str, object] | None, batch: int
) -> Callable[[Function], Function]:
    _check_name(name)
    try:
        part = parse_scope(feed, scope)
        check_start(feed, start)
        check_batch(batch)
    except Refusal as refusal:
        raise _wrong(name, refusal) from None

    def register(function: Function) -> Function:
        _check_name(name)
        # Calling an async or generator function runs none of its body.
        lazy = (
            inspect.iscoroutinefunction,
            inspect.isgeneratorfunction,
            inspect.isasyncgenfunction,
        )
        if not callable(function) or any(is_lazy(function) for is_lazy in lazy):
            raise _wrong(name, NOT_PLAIN)
        declared[name] = Declaration(name, FUNCTION, feed, *part, start, batch, function)
        return function

    return register


def mirror(feed: Feed, name: str, target: Any, scope: Mapping[str, object] | None) -> None:
    # Imported here, since a project with no mirror need not load an HTTP client.
    from changes.client import ClientError, destination_of

    _check_name(name)
    try:
        part, destination = parse_scope(feed, scope), destination_of(target)
    except (Refusal, ClientError) as error:
        raise _wrong(name, error) from None
    if not feed.snapshot:
        raise _wrong(name, f"A mirror needs a snapshot. Give the feed {feed.name} snapshot=True.")
    new = Declaration(name, MIRROR, feed, *part, "snapshot", MIRROR_BATCH, target, destination)
    for other in declared.values():
        if other.target == target:
            raise _wrong(name, f"The mirror {other.name!r} has the same destination.")
    declared[name] = new


def check_start(feed: Feed, start: str) -> None:
    valid = STARTS if feed.snapshot else STARTS[:2]
    if start not in valid:
        cause = f"The feed {feed.name} has no snapshot." * (start == "snapshot")
        cause = cause or f"It cannot start from {start!r}."
        raise Refusal(f"{cause} Choose from: {', '.join(valid)}.")


def check_batch(batch: object) -> None:
    if not (type(batch) is int and 1 <= batch <= LARGEST_BATCH):
        raise Refusal(f"The batch size must be a whole number from 1 to {LARGEST_BATCH}.")


def parse_scope(feed: Feed, scope: Mapping[str, object] | None) -> tuple[str, str]:
    """The scope's name, and its value as a query parameter would spell it."""
    if scope is None:
        return "", ""
    name, value = feed.only_scope(scope)
    if value is None or isinstance(value, list):
        raise Refusal(f"The scope {name!r} takes one value.")
    one_line(str(value), "scope's value")
    return name, str(value)


def _check_name(name: object) -> None:
    pattern = rf"(?!{WEBHOOK_PREFIX}_)[A-Za-z][A-Za-z0-9_.-]{{0,59}}"
    if not (isinstance(name, str) and re.fullmatch(pattern, name)):
        # Leave `name` out of the message: it may be a misplaced destination, with a password.
        raise ImproperlyConfigured(
            "A subscription's first argument is its name: a letter, and then up to 59 letters,"
            f" digits, _, . or -. Names that start with {WEBHOOK_PREFIX}_ are those of webhooks."
        )
    if name in declared:
        raise ImproperlyConfigured(f"Two subscriptions are named {name!r}.")


def _wrong(name: str, cause: object) -> ImproperlyConfigured:
    return ImproperlyConfigured(f"The subscription {name!r} is wrong. {cause}")
