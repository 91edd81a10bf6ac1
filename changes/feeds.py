"""What a developer writes to declare a feed."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import reduce
from typing import Any, TypeVar, cast

from django.core.exceptions import ImproperlyConfigured
from django.db import models, transaction
from django.dispatch import Signal
from django.http import HttpResponseBase
from django.utils.module_loading import import_string

from changes.models import Audience

M = TypeVar("M", bound=models.Model)

DEFAULT_VIEW = "changes.views.FeedView"

registry: dict[str, "Feed"] = {}
# Sent with each new `source`.
declared = Signal()


@dataclass(frozen=True, slots=True)
class Change:
    """What a write means to readers. `None` among a scope's values is skipped."""

    type: str
    data: Mapping[str, Any] = field(default_factory=dict)
    subject: Mapping[str, Any] = field(default_factory=dict)
    scopes: Mapping[str, Iterable[object]] = field(default_factory=dict)
    audience: str = Audience.PUBLIC
    occurred_at: datetime | None = None


Describe = Callable[[M, str], Change | None]


@dataclass(frozen=True)
class Source:
    """A model that a feed tracks."""

    feed: "Feed"
    model: type[models.Model]
    describe: Describe[Any]
    key: str
    select_related: Sequence[str]
    exact: bool

    @property
    def label(self) -> str:
        return self.model._meta.label_lower

    def record_id(self, record: models.Model) -> str:
        return str(reduce(getattr, self.key.split("__"), record))

    def records(self) -> models.QuerySet[Any]:
        records = self.model._base_manager.order_by("pk")
        return records.select_related(*self.select_related) if self.select_related else records


class Feed:
    def __init__(
        self,
        name: str,
        *,
        permission_classes: Sequence[Any],
        scopes: Sequence[str] = (),
        retention: timedelta | None = None,
        view: type[Any] | None = None,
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
        if retention is not None and not (
            isinstance(retention, timedelta) and retention > timedelta(0)
        ):
            raise ImproperlyConfigured(f"The retention of {name!r} must be a positive timedelta.")
        self.name = name
        self.permission_classes = permission_classes
        self.scopes = tuple(scopes)
        self.retention = retention
        self.view: type[Any] = view
        self.sources: list[Source] = []
        registry[name] = self

    def track(
        self,
        model: type[M],
        *,
        key: str = "pk",
        select_related: Sequence[str] = (),
        exact: bool = False,
    ) -> Callable[[Describe[M]], Describe[M]]:
        """Decorate the function that describes a "created", "updated" or "deleted" record.

        `key` names the field that identifies a record, and `select_related` the relations that
        the function reads, so that a baseline fetches them in bulk. `exact` says that records
        are never deleted and always match their latest event, which `verify_feed` then checks.
        """

        def register(describe: Describe[M]) -> Describe[M]:
            source = Source(
                self, model._meta.concrete_model or model, describe, key, select_related, exact
            )
            declared.send(Feed, source=source)
            self.sources.append(source)
            return describe

        return register

    def scope_key(self, name: str, value: object) -> str:
        text = f"{self.name}\0{name}\0{value}"
        return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()

    def scope_keys(self, change: Change) -> list[str]:
        keys = set()
        for name, values in change.scopes.items():
            if name not in self.scopes:
                raise ImproperlyConfigured(f"The feed {self.name!r} declares no scope {name!r}.")
            if isinstance(values, str) or not hasattr(values, "__iter__"):
                raise ImproperlyConfigured(f"The scope {name!r} takes a list, not one value.")
            keys.update([self.scope_key(name, value) for value in values if value is not None])
        return sorted(keys)

    def as_view(self) -> Callable[..., HttpResponseBase]:
        view = self.view.as_view(feed=self, permission_classes=self.permission_classes)
        # A read may number events, and must not hold the head until the request ends.
        return transaction.non_atomic_requests(cast(Callable[..., HttpResponseBase], view))
