"""The subscriptions' models. Integer times are by the database's clock, in microseconds."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar, TypeVar
from urllib.parse import urlencode

from django.apps import apps
from django.db import models
from django.db.models import Q
from django.utils import timezone

from changes.feeds import registry
from changes.models import Claimable, Primary
from changes.recovery import identity
from changes.subscriptions import tasks
from changes.subscriptions.declarations import FUNCTION, HANDLER, MIRROR, declared
from changes.utils.fields import UncheckedJSONField

COPIED = (
    "This database is a copy of the one where it ran, or its identity differs."
    " Resume it only if this is now the real database."
)
STALLED = "One batch has been running for over a minute."
UNDECLARED, UNMIGRATED = "not declared", "not migrated"

S = TypeVar("S", bound="BaseSubscription")


class BaseSubscription(Claimable):
    """What every kind stores: its place in a feed, its lease and its failures."""

    id: Any
    kind: Any
    # The dotted path of each kind's `Worker`.
    workers: ClassVar[dict[str, str]]
    # The name of the take-back kind that records a pause.
    pause_takeback: ClassVar[str]
    # The fields that an operator can change while a worker holds the lease.
    reloaded: ClassVar[tuple[str, ...]] = ("paused",)
    # Whether the runner looks for its events many times a second.
    is_urgent: ClassVar[bool] = False
    # Whether a lost worker may have left a transaction open.
    has_transactions: ClassVar[bool] = False

    feed = models.CharField(max_length=40)
    scope = models.TextField(blank=True)
    scope_value = models.TextField(blank=True)
    scope_key = models.UUIDField(null=True)
    created_at = models.DateTimeField(default=timezone.now)
    # Why an operator or its failures paused it. Empty if neither did.
    paused = models.TextField(blank=True)
    # The identity of the database where it may run. See `changes.recovery.identity`.
    identity = models.CharField(max_length=32, db_default="")

    # The cursor to read from next, and its position.
    cursor = models.TextField()
    position = models.BigIntegerField()
    # When it last began anew: at its start, a restart or a resync. Zero if it is not known.
    started_at = models.BigIntegerField(default=0, db_default=0)
    # An order to resync that goes before any event. Stored, so that each retry sends the same one.
    pending_resync = models.TextField(blank=True, db_column="owed")

    # How many failures there have been since the last success.
    failures = models.IntegerField(default=0)
    failing_since = models.BigIntegerField(default=0)
    retry_at = models.BigIntegerField(default=0)

    # The position, or place in the snapshot, of the one event that fails. Null if none is known to.
    failing_at = models.BigIntegerField(null=True)

    last_error = models.TextField(blank=True)
    # Zero if it is not known.
    last_error_at = models.BigIntegerField(default=0, db_default=0)
    # How often its feed has forgotten a record. See `changes.subscriptions.failures`.
    erasures = models.IntegerField(default=0, db_default=0)
    # Newest first, each as its time, the operator, what was skipped and the error.
    skipped = UncheckedJSONField(default=list, db_default=[])

    objects: ClassVar["models.Manager[Any]"] = Primary()

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return str(self.pk)

    @classmethod
    def is_in_use(cls) -> bool:
        """False if this code could run no row of the table, so the table need not be read."""
        return True

    @classmethod
    def runnable(cls) -> Q:
        """Matches the rows that have no `obstacle`."""
        raise NotImplementedError

    @property
    def obstacle(self) -> str:
        """Why this code cannot run the subscription, as its `state`. Empty if it can."""
        raise NotImplementedError

    @property
    def target(self) -> str:
        """Where its events go, with no password."""
        raise NotImplementedError

    @property
    def batch_size(self) -> int:
        """How many events it gets at once, at most."""
        raise NotImplementedError

    @property
    def resyncs_with_snapshot(self) -> bool:
        return registry[self.feed].snapshot

    @property
    def has_failed_deliveries(self) -> bool:
        """Whether an event that fails is set aside, so that the others can go on."""
        return self.kind in (HANDLER, MIRROR)

    def values_to_start_anew(self, start: str = "") -> dict[str, Any]:
        """The fields to store with the new cursor at a resync, or at a restart from `start`."""
        return {}

    def check_resumable(self) -> None:
        """Raises a Refusal that says why it cannot be resumed."""

    @property
    def state(self) -> str:
        if self.obstacle:
            return self.obstacle
        return "paused" if self.paused_because else "failing" if self.failures else "active"

    @property
    def next_retry(self) -> int:
        """When the next retry is due. Zero unless the subscription is failing."""
        return self.retry_at if self.state == "failing" else 0

    @property
    def failure(self) -> tuple[str, int, str] | None:
        """The failure's cursor, start and error. They change when another event is the cause."""
        return (self.cursor, self.failing_since, self.last_error) if self.failures else None

    @property
    def is_stalled(self) -> bool:
        return bool(self.failures) and self.last_error == STALLED

    @property
    def is_in_a_copy(self) -> bool:
        return self.identity not in self.accepted_identities

    @property
    def paused_because(self) -> str:
        """Why it is paused, if it is. Being a copy comes first, as `resume` ends both pauses."""
        return f"{COPIED * self.is_in_a_copy} {self.paused}".strip()

    @cached_property
    def accepted_identities(self) -> list[str]:
        return identity.accepted()

    @property
    def scope_query(self) -> str:
        return urlencode({self.scope: self.scope_value} if self.scope else {})


class Subscription(BaseSubscription):
    """A function, a handler or a mirror. `migrate` stores it, from its declaration."""

    workers: ClassVar[dict[str, str]] = {
        FUNCTION: "changes.subscriptions.functions.FunctionWorker",
        HANDLER: "changes.subscriptions.handlers.HandlerWorker",
        MIRROR: "changes.subscriptions.mirrors.MirrorWorker",
    }
    pause_takeback = "subscription paused"
    is_urgent = has_transactions = True

    id = models.CharField("name", max_length=60, primary_key=True)
    kind = models.CharField(max_length=20)
    # A mirror's destination, with no password.
    destination = models.TextField(blank=True)
    # Only code whose declaration has this digest runs it.
    declaration = models.CharField(max_length=16)

    class Meta:
        default_permissions = ("view", "change")

    @classmethod
    def is_in_use(cls) -> bool:
        return bool(declared)

    @classmethod
    def runnable(cls) -> Q:
        return Q(declaration__in=[it.digest for it in declared.values()])

    @property
    def obstacle(self) -> str:
        if self.pk not in declared:
            return UNDECLARED
        return "" if declared[self.pk].digest == self.declaration else UNMIGRATED

    @property
    def target(self) -> str:
        if self.kind == MIRROR or self.obstacle:
            return self.destination
        function = declared[self.pk].target
        if tasks.is_task(function):
            return tasks.name_of(function)
        named = function if hasattr(function, "__qualname__") else type(function)
        return f"{named.__module__}.{named.__qualname__}"

    @property
    def batch_size(self) -> int:
        return declared[self.pk].batch

    @property
    def resyncs_with_snapshot(self) -> bool:
        return self.kind != HANDLER and super().resyncs_with_snapshot


class FailedDelivery(models.Model):
    """An event that a handler raised on or has yet to get, or a record that a mirror refused."""

    # A constraint would keep `pg_restore --clean` of an older dump from dropping the subscriptions.
    subscription = models.ForeignKey(
        Subscription, models.CASCADE, db_index=False, db_constraint=False
    )
    feed = models.CharField(max_length=40)
    # As in `Event`. The type is empty for an order to resync.
    record_type = models.CharField(max_length=150)
    record_id = models.TextField()
    # For a mirror, the name of the record's source.
    source = models.TextField()
    event_uid = models.CharField(max_length=40)
    # For a handler, the event as JSON, so that it outlives pruning.
    event = models.TextField()
    error = models.TextField()
    failures = models.IntegerField()
    since = models.BigIntegerField()
    # Null while it waits behind an earlier event of its record.
    retry_at = models.BigIntegerField(null=True)

    objects: ClassVar["models.Manager[FailedDelivery]"] = Primary()

    class Meta:
        default_permissions = ("view", "change")
        verbose_name_plural = "failed deliveries"
        indexes = (
            models.Index(fields=["subscription", "record_id"], name="failed_record"),
            models.Index(fields=["retry_at"], name="failed_due"),
        )

    def __str__(self) -> str:
        return self.event_uid or f"{self.record_type} {self.record_id}"

    @property
    def is_resync(self) -> bool:
        return not self.record_type


class MirrorCheck(Claimable):
    """A mirror's requested check or repair, and its last one. See `check_results`."""

    subscription = models.OneToOneField(
        Subscription, models.CASCADE, primary_key=True, db_constraint=False
    )
    # Null unless one is waiting or under way.
    requested_at = models.BigIntegerField(null=True)
    wants_repair = models.BooleanField(default=False)
    # A `check_results.Result`, and when that check ended.
    result = UncheckedJSONField(null=True)
    ended_at = models.BigIntegerField(default=0)
    # Why a later one did not finish, and when. See `changes.subscriptions.failures`.
    error = models.TextField(blank=True)
    failed_at = models.BigIntegerField(default=0)

    objects: ClassVar["models.Manager[MirrorCheck]"] = Primary()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.pk)


class ModelCopy(models.Model):
    """The checkpoint of a mirror whose destination is a model."""

    label = models.CharField(max_length=200, primary_key=True)
    checkpoint = models.TextField()
    # See `changes.subscriptions.model_destination`.
    sample = UncheckedJSONField(default=list)

    objects: ClassVar["models.Manager[ModelCopy]"] = Primary()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.label


class StagedPage(models.Model):
    """Records that a rebuild has read, and has yet to write to a model's table."""

    label = models.CharField(max_length=200)
    # JSON pairs of id and data. A deletion has only its id.
    records = models.TextField()

    objects: ClassVar["models.Manager[StagedPage]"] = Primary()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"A page for {self.label}"


def tables() -> list[type[BaseSubscription]]:
    """The subscription models: one for functions and mirrors, and one for webhooks if installed."""
    return [model for model in apps.get_models() if issubclass(model, BaseSubscription)]


def with_identities(rows: Iterable[S]) -> list[S]:
    """Look up the database's identity once, and cache it on all the rows."""
    rows = list(rows)
    for row in rows[1:]:
        row.accepted_identities = rows[0].accepted_identities
    return rows
