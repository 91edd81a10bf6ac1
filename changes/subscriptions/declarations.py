"""What `feed.subscribe`, `on` and `mirror` declare. A mistake is refused at start-up."""

import inspect
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from django.core.exceptions import ImproperlyConfigured
from django.db.models import Model
from django.utils.module_loading import import_string

from changes.errors import Refusal
from changes.feeds import Feed, Source
from changes.subscriptions import mappings, matching, tasks
from changes.subscriptions.matching import Matching
from changes.utils.ids import digest
from changes.utils.text import one_line

if TYPE_CHECKING:
    from changes.client import Destination

FUNCTION, HANDLER, MIRROR = "function", "handler", "mirror"
STARTS = ("now", "start", "snapshot")
LARGEST_BATCH = 10_000
# Events per mirror page. This is clearly faster than an HTTP reader's 500.
MIRROR_BATCH = 2000
HANDLER_BATCH = 2000
# Imported by dotted path, since that module imports this one.
MODEL_DESTINATION = "changes.subscriptions.model_destination.ModelDestination"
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
    matching: Matching | None = None
    # For a mirror: the only model to copy, and the project's own mappings for OpenSearch.
    model: type[Model] | None = None
    own_mappings: Mapping[str, Any] = field(default_factory=dict)
    # Only one thread at a time may use a destination.
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def destination_name(self) -> str:
        return "" if self.destination is None else str(self.destination)

    @property
    def sources(self) -> list[Source]:
        return matching.sources_of(self.feed, self.model) if self.model else self.feed.sources

    @cached_property
    def typed_mappings(self) -> dict[str, Any]:
        """Read only after start-up, when all models have been published."""
        return mappings.of_sources(self.sources) if _takes_mappings(self.destination) else {}

    def prepared(self, *, is_new: bool = False) -> "Destination":
        """The mirror's destination, or with `is_new` one that shares no connection with that."""
        found: Any = self.destination
        if is_new and not isinstance(self.target, type):
            found = import_string("changes.client.destination_of")(self.target)
        if _takes_mappings(found):
            found.use_mappings(self.typed_mappings, self.own_mappings)
        return cast("Destination", found)

    @cached_property
    def digest(self) -> str:
        """A digest of what the cursor depends on: not the function, `start` or `batch`."""
        where = (self.feed.name, self.scope, self.scope_value, self.destination_name)
        shape = (self.model and self.sources[0].label, self.typed_mappings, dict(self.own_mappings))
        return digest(self.name, self.kind, *where, *(shape if any(shape) else ()))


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
        _check_plain(name, function)
        declared[name] = Declaration(name, FUNCTION, feed, *part, start, batch, function)
        return function

    return register


def on(feed: Feed, name: str, model: object, *conditions: Any) -> Callable[[Any], Any]:
    _check_name(name)
    try:
        wanted = matching.parse(feed, model, *conditions)
    except Refusal as refusal:
        raise _wrong(name, refusal) from None

    def register(target: Any) -> Any:
        _check_name(name)
        if not tasks.is_task(target):
            _check_plain(name, target)
        start = (name, HANDLER, feed, "", "", "now", HANDLER_BATCH)
        declared[name] = Declaration(*start, target, matching=wanted)
        return target

    return register


def mirror(
    feed: Feed,
    name: str,
    target: Any,
    scope: Mapping[str, object] | None,
    model: type[Model] | None,
    own_mappings: Mapping[str, Any] | None,
) -> None:
    # Imported here, since a project with no mirror need not load an HTTP client.
    from changes.client import ClientError, destination_of

    _check_name(name)
    try:
        part = parse_scope(feed, scope)
        sources = feed.sources if model is None else matching.sources_of(feed, model)
        if isinstance(target, type) and issubclass(target, Model):
            destination = import_string(MODEL_DESTINATION).of(name, target, sources)
            model = sources[0].model
        else:
            destination = destination_of(target)
    except (Refusal, ClientError) as error:
        raise _wrong(name, error) from None
    if not feed.snapshot:
        raise _wrong(name, f"A mirror needs a snapshot. Give the feed {feed.name} snapshot=True.")
    if own_mappings is not None and not (
        isinstance(own_mappings, dict) and _takes_mappings(destination)
    ):
        raise _wrong(name, "mappings is a dict, and only for OpenSearch.")
    for other in declared.values():
        if other.kind == MIRROR and other.target == target:
            raise _wrong(name, f"The mirror {other.name!r} has the same destination.")
    start = (name, MIRROR, feed, *part, "snapshot", MIRROR_BATCH, target, destination)
    declared[name] = Declaration(*start, model=model, own_mappings=own_mappings or {})


def _takes_mappings(destination: object) -> bool:
    return hasattr(destination, "use_mappings")


def _check_plain(name: str, function: object) -> None:
    # Calling an async or generator function runs none of its body.
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if not callable(function) or any(is_lazy(function) for is_lazy in lazy):
        raise _wrong(name, NOT_PLAIN)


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
