"""What a developer writes to declare a feed."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache
from inspect import Parameter, currentframe, signature
from operator import attrgetter
from types import NoneType
from typing import TYPE_CHECKING, Any, TypeVar, cast
from uuid import UUID

from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, models, transaction
from django.dispatch import Signal
from django.http import HttpResponseBase
from django.urls import ResolverMatch
from django.utils.functional import Promise
from django.utils.module_loading import import_string

from changes.errors import Refusal, choose_from
from changes.models import Audience, Event
from changes.utils.code_digest import Site, code_digest
from changes.utils.ids import digest
from changes.utils.immutable import immutable
from changes.utils.prefetch import prefetch
from changes.utils.slicing import audience_slice

if TYPE_CHECKING:
    from changes.publishing.publication import Publication

Describe = Callable[..., "Change | None"]
# A `scope_for` function. It gets a DRF request.
ScopeFor = Callable[[Any], Mapping[str, object] | None]
# A path, or a `Prefetch`.
Lookup = Any
T = TypeVar("T")
D = TypeVar("D", bound=Describe)
S = TypeVar("S", bound=Callable[[list[dict[str, Any]]], object])

# Imported by dotted path, since these modules import this one.
DEFAULT_VIEW, FORGET = "changes.views.FeedView", "changes.log.erasure.forget"
PUBLISH = "changes.publishing.publication.source_of"
HISTORY = "changes.log.history.history"
DECLARATIONS = "changes.subscriptions.declarations"
# A key in a record's `_state`, naming the source whose `prefetch_related` has been applied.
PREFETCHED = "changes_prefetched"
# The most values of a scope that one reader can have.
MOST_SCOPES = 100
PLAIN_VALUES = (str, int, UUID, Decimal, float, date, time, Enum, Promise, NoneType)

registry: dict[str, "Feed"] = {}
# Sent with each new `source`.
declared = Signal()


@immutable
class Change:
    """What a write means to readers. `None` among a scope's values is skipped."""

    type: str
    data: Mapping[str, Any] = field(default_factory=dict)
    subject: Mapping[str, Any] = field(default_factory=dict)
    scopes: Mapping[str, Iterable[object]] = field(default_factory=dict)
    audience: str = Audience.PUBLIC
    occurred_at: datetime | None = None
    # Readers of the whole feed do not get it.
    scoped_only: bool = False


@dataclass(frozen=True, eq=False)
class Source:
    """A model that a feed tracks or publishes."""

    feed: "Feed"
    # The model's label, with a number if the feed tracks the model more than once.
    name: str
    model: type[models.Model]
    function: Describe
    # A digest of the function's code and its `version`.
    function_digest: str
    # The function, cut down to what decides who gets its event.
    audience_slice: Describe
    key: str = "pk"
    select_related: Sequence[str] = ()
    prefetch_related: Sequence[Lookup] = ()
    fields: Sequence[str] | None = None
    related: Sequence[str] = ()
    exact: bool = False
    append_only: bool = False
    in_transaction: bool = False
    # Set if the function is the engine's own.
    publication: "Publication | None" = None

    @property
    def gives_states(self) -> bool:
        """Whether each event has a record's whole state, and a hidden record is deleted."""
        return self.feed.snapshot or self.publication is not None

    @cached_property
    def needs_instances(self) -> bool:
        """Whether a project's code reads the records. Otherwise only their columns are loaded."""
        return not self.publication or self.publication.serializer is not None

    @cached_property
    def is_self_contained(self) -> bool:
        """Whether describing a record runs neither a project's code nor a query."""
        return not (self.needs_instances or self.related)

    @cached_property
    def label(self) -> str:
        return concrete(self.model)._meta.label_lower

    @cached_property
    def own_fields(self) -> list[str] | None:
        """The names in `fields` that are not paths. None if all of the record's fields count."""
        own = [name for name in self.fields or () if "__" not in name]
        return None if self.fields is None or (self.fields and not own) else own

    @cached_property
    def takes_previous(self) -> bool:
        return self._previous is not None

    @cached_property
    def is_called_directly(self) -> bool:
        """Whether `describe` adds nothing to a call, so that bulk work can skip it."""
        return not (self.prefetch_related or self.takes_previous)

    @cached_property
    def _previous(self) -> Parameter | None:
        parameters = signature(self.function).parameters
        required = [
            p for p in parameters.values() if p.default is p.empty and p.kind < p.VAR_POSITIONAL
        ]
        return parameters.get("previous") or next(iter(required[2:]), None)

    def describe(
        self, record: models.Model, change: str, previous: models.Model | None = None
    ) -> Change | None:
        if self.prefetch_related:
            self.prefetch([record] if previous is None else [previous, record])
        if self._previous is None:
            return self.function(record, change)
        if self._previous.kind == Parameter.POSITIONAL_ONLY:
            return self.function(record, change, previous)
        return self.function(record, change, **{self._previous.name: previous})

    def prefetch(self, records: Iterable[models.Model]) -> None:
        """Apply `prefetch_related` to the records that do not have it yet."""
        name = (self.feed.name, self.name)
        if lacking := [it for it in records if vars(it._state).get(PREFETCHED) != name]:
            prefetch(lacking, self.prefetch_related)
            for record in lacking:
                vars(record._state)[PREFETCHED] = name

    def record_id(self, record: models.Model) -> str:
        return str(self._key_of(record))

    @cached_property
    def _key_of(self) -> Callable[[models.Model], object]:
        return attrgetter(self.key.replace("__", "."))

    def records(self) -> models.QuerySet[Any]:
        records = self.model._base_manager.using(DEFAULT_DB_ALIAS).order_by("pk")
        return records.select_related(*self.select_related) if self.select_related else records


def concrete(model: type[models.Model]) -> type[models.Model]:
    return model._meta.concrete_model or model


def family(model: type[models.Model]) -> Iterator[type[models.Model]]:
    """The model, and its proxies and children."""
    yield model
    for child in model.__subclasses__():
        yield from family(child)


class Feed:
    def __init__(
        self,
        name: str,
        *,
        permission_classes: Sequence[Any],
        scopes: Sequence[str] = (),
        retention: timedelta | None = None,
        view: type[Any] | None = None,
        snapshot: bool = False,
        scope_for: ScopeFor | None = None,
        audit: timedelta | None = timedelta(days=1),
        around: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        view = view or import_string(DEFAULT_VIEW)
        if not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", name):
            raise ImproperlyConfigured(
                f"The feed name {name!r} must be up to 40 lower-case letters, digits, _ or -."
            )
        if name in registry:
            raise ImproperlyConfigured(f"Two feeds are named {name!r}.")
        if not permission_classes:
            raise ImproperlyConfigured(
                f"The feed {name!r} names no permission class. To publish it, say [AllowAny]."
            )
        if taken := {view.cursor_param, "limit", "wait"}.intersection(scopes):
            raise ImproperlyConfigured(f"{taken.pop()!r} is a parameter and cannot name a scope.")
        if isinstance(scopes, str):
            raise ImproperlyConfigured(f"The scopes of {name!r} must be a list, not one string.")
        if scope_for is not None and not (callable(scope_for) and scopes):
            raise ImproperlyConfigured(
                f"The scope_for of {name!r} must be a function, and needs scopes to choose from."
            )
        for option, span in {"retention": retention, "audit": audit}.items():
            if span is not None and not (isinstance(span, timedelta) and span > timedelta(0)):
                raise ImproperlyConfigured(
                    f"The {option} of {name!r} must be a positive timedelta."
                )
        if not callable(around) or (hasattr(around, "__enter__") and not isinstance(around, type)):
            raise ImproperlyConfigured(
                f"The around of {name!r} must be a function that gives a context manager. Pass"
                " the function without calling it."
            )
        self.name = name
        self.permission_classes = permission_classes
        self.scopes = tuple(scopes)
        self.scope_for = scope_for
        self.retention = retention
        self.snapshot = snapshot
        self.audit = audit
        self.around = around
        self.view: type[Any] = view
        self.sources: list[Source] = []
        registry[name] = self

    def publish(
        self,
        model: type[models.Model],
        fields: Sequence[str] | None = None,
        *,
        serializer: type[Any] | None = None,
        scopes: Mapping[str, str] | None = None,
        where: Mapping[str, object] | None = None,
    ) -> None:
        """Give an event for each change to these fields, or to what a DRF serializer gives.

        docs/engine/publishing.md explains the options.
        """
        _check_model(model)
        source_of = import_string(PUBLISH)
        self._add(source_of(self, model, fields, serializer, scopes or {}, where or {}))

    def track(
        self,
        model: type[models.Model],
        *,
        key: str = "pk",
        select_related: Sequence[str] = (),
        prefetch_related: Sequence[Lookup] = (),
        fields: Sequence[str] | None = None,
        related: Sequence[str] = (),
        exact: bool = False,
        append_only: bool = False,
        in_transaction: bool = False,
        version: int | str = 1,
    ) -> Callable[[D], D]:
        """Decorate the function that describes a "created", "updated" or "deleted" record.

        docs/engine/feed-reference.md explains the options.
        """
        lists = {"fields": fields, "related": related}
        lists |= {"select_related": select_related, "prefetch_related": prefetch_related}
        for option, value in lists.items():
            if isinstance(value, str | models.Prefetch):
                raise ImproperlyConfigured(f"{option} must be a list, not one name.")
        _check_model(model)
        frame = currentframe()
        caller = Site.of(frame.f_back) if frame and frame.f_back else None

        def register(describe: D) -> D:
            code = code_digest(describe, model, caller, prefetch_related)
            source = Source(
                self,
                self.name_for(model),
                model,
                describe,
                key=key,
                select_related=select_related,
                prefetch_related=prefetch_related,
                fields=fields,
                related=related,
                exact=exact,
                # A snapshot needs every record's latest description.
                append_only=append_only and not self.snapshot,
                in_transaction=in_transaction,
                function_digest=digest(code, str(version)),
                audience_slice=audience_slice(describe, model),
            )
            self._add(source)
            return describe

        return register

    def name_for(self, model: type[models.Model]) -> str:
        """The name of the model's next source."""
        label = concrete(model)._meta.label_lower
        earlier = sum(source.label == label for source in self.sources)
        return f"{label}#{earlier + 1}" if earlier else label

    def _add(self, source: Source) -> None:
        declared.send(Feed, source=source)
        self.sources.append(source)

    def subscribe(
        self,
        name: str,
        *,
        start: str = "now",
        scope: Mapping[str, object] | None = None,
        batch: int = 100,
    ) -> Callable[[S], S]:
        """Decorate a function that `upkeep` calls with each batch of this feed's events.

        docs/engine/subscriptions.md explains the options.
        """
        subscribe = import_string(f"{DECLARATIONS}.subscribe")
        return cast(Callable[[S], S], subscribe(self, name, start, scope, batch))

    def on(
        self,
        name: str,
        model: type[models.Model],
        *,
        change: str | None = None,
        changed: Sequence[str] | None = None,
        becomes: Mapping[str, object] | None = None,
    ) -> Callable[[T], T]:
        """Decorate a function or a task that `upkeep` calls for each such write to the model.

        docs/engine/handlers.md explains the options.
        """
        on = import_string(f"{DECLARATIONS}.on")
        return cast(Callable[[T], T], on(self, name, model, change, changed, becomes))

    def mirror(
        self,
        name: str,
        destination: object,
        *,
        scope: Mapping[str, object] | None = None,
        model: type[models.Model] | None = None,
        mappings: Mapping[str, Any] | None = None,
    ) -> None:
        """Have `upkeep` keep a copy in a model, at a path or URL, or in a `client.Destination`."""
        import_string(f"{DECLARATIONS}.mirror")(self, name, destination, scope, model, mappings)

    def forget(self, model: type[models.Model], key: object) -> int:
        """Erase a deleted or hidden record's text from its events. Returns how many were changed.

        Raises `changes.errors.Refusal` if readers can still see the record.
        """
        return int(import_string(FORGET)(self, model, key))

    def history(self, model: type[models.Model], key: object) -> list[dict[str, Any]]:
        """A record's stored events, oldest first, each with `context` and `previous`."""
        return list(import_string(HISTORY)(self, model, key))

    def records_of(self, event: Event) -> Iterator[tuple[Source, models.Model]]:
        """The event's record, if it still exists, for each source that tracks the model."""
        for source in self.sources:
            if source.label == event.record_type and (
                record := source.records().filter(**{source.key: event.record_id}).first()
            ):
                yield source, record

    def scope_key(self, name: str, value: object) -> str:
        return _scope_digest(f"{self.name}\0{name}\0{value}")

    def no_such_scope(self, name: object) -> str:
        return f"The feed {self.name!r} declares no scope {name!r}. {choose_from(self.scopes)}"

    def only_scope(self, scope: object) -> tuple[str, object]:
        """The name and value in a dict of one scope. The value may be None, or a list of values."""
        if not (isinstance(scope, Mapping) and len(scope) == 1):
            raise Refusal(f"A scope is a dict of one name and value. {choose_from(self.scopes)}")
        [(name, value)] = scope.items()
        if name not in self.scopes:
            raise Refusal(self.no_such_scope(name))
        try:
            if not isinstance(value, list | tuple | Set | models.QuerySet):
                return name, scope_value(name, value)
            values = dict.fromkeys(scope_value(name, it) for it in value if it is not None)
            if len(values) > MOST_SCOPES:
                raise Refusal(f"The scope {name!r} takes at most {MOST_SCOPES} values.")
            return name, list(values)
        except ImproperlyConfigured as error:
            raise Refusal(str(error)) from None

    def scope_keys(self, change: Change) -> str:
        """The keys of the change's scopes, sorted and joined by spaces."""
        if not change.scopes:
            return ""
        keys = set()
        for name, values in change.scopes.items():
            if name not in self.scopes:
                raise ImproperlyConfigured(self.no_such_scope(name))
            if isinstance(values, str) or not hasattr(values, "__iter__"):
                raise ImproperlyConfigured(f"The scope {name!r} takes a list, not one value.")
            for value in values:
                if value is not None:
                    keys.add(self.scope_key(name, scope_value(name, value)))
        return " ".join(sorted(keys))

    def as_view(self, **options: Any) -> Callable[..., HttpResponseBase]:
        """It takes the keyword arguments of DRF's own `as_view`."""
        options = {"permission_classes": self.permission_classes, **options}
        view = self.view.as_view(feed=self, **options)
        # Opt out of ATOMIC_REQUESTS: a read may lock the head, and must release it at once.
        return transaction.non_atomic_requests(cast(Callable[..., HttpResponseBase], view))


def _check_model(model: Any) -> None:
    if not (isinstance(model, type) and issubclass(model, models.Model)):
        raise ImproperlyConfigured(f"Give a model's class, not a {type(model).__name__}.")
    if model._meta.abstract:
        raise ImproperlyConfigured(f"{model.__name__} is abstract. Track its subclasses.")


def scope_value(name: str, value: object) -> object:
    """The plain value that names a scope. A model instance stands for its primary key.

    Other objects are refused, since their text could name someone else's scope, as the name of a
    user called "1" would.
    """
    if isinstance(value, PLAIN_VALUES):
        return value
    if isinstance(value, models.Model) and value.pk is not None:
        return scope_value(name, value.pk)
    raise ImproperlyConfigured(
        f"The scope {name!r} takes one value, such as a text, a number or a saved model instance."
        f" It got one of type {type(value).__name__}."
    )


# Cached, since many records share a scope.
@lru_cache(4096)
def _scope_digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def feed_at(match: ResolverMatch) -> Feed | None:
    feed: Feed | None = getattr(match.func, "initkwargs", {}).get("feed")
    return feed
