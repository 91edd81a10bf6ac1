import secrets
from datetime import datetime
from typing import Any

from django.db import DEFAULT_DB_ALIAS, models
from django.db.models import Func, Q

from changes.utils.fields import UncheckedJSONField
from changes.utils.query_caches import uncached
from changes.utils.times import SECOND, time_of

NUMBERED = Q(position__isnull=False)
HAS_SUBJECT = ~Q(subject="")
# Two indexes hold these in place of whole values, since PostgreSQL stores a repeated key only once.
# The start of an id is its time, to 32 ms. A block is about a second's worth of positions.
UID_START_LENGTH, BLOCK_BITS = 13, 20
# Written as templates, since SQLite uses no such index for an expression with parameters.
UID_START = Func("uid", template=f"substr(%(expressions)s, 1, {UID_START_LENGTH})")
BLOCK = Func("position", template=f"(%(expressions)s >> {BLOCK_BITS})")


class Audience(models.TextChoices):
    PUBLIC = "public"
    TEST = "test"
    PRIVATE = "private"
    # Public, for readers who ask for more than the feed's plain events.
    EXTRA = "extra"


class Snapshot(models.IntegerChoices):
    OFF = 0
    FILLING = 1
    WHOLE = 2


class RecordState(models.IntegerChoices):
    """Of a latest description. Only the first has a digest, so a repair sends the others again."""

    DESCRIBED = 0
    # The function raised when it was asked for the record's state.
    FAILED = 1
    # Another record's deletion took this record's key from readers.
    LOST = 2
    # Readers were not told of its creation, so its next write is described as one.
    UNANNOUNCED = 3
    # It was forgotten while hidden. Nothing more is stored until it is written or becomes visible.
    FORGOTTEN = 4
    # It was forgotten, and a restore has brought it back. Only a write to it publishes it again.
    RESTORED = 5


class TombstoneState(models.IntegerChoices):
    KNOWN = 0
    # The function raised when it was asked for "deleted".
    FAILED = 1
    # The record was forgotten, so its deletion has no data.
    ERASED = 2


class Cause(models.IntegerChoices):
    """Why a record is held, which decides how long its next retry may take."""

    RAISED = 0
    SLOW = 1
    # Other records had used up the time that a backlog may lose to slow ones.
    NOT_TRIED = 2
    # It was not tried at first, and then a very short try ran out of time.
    NOT_QUICK = 3


def new_token() -> str:
    return secrets.token_hex(8)


class Primary(models.Manager[Any]):
    """Ignores routers and caches: a copy that is behind would look like a restore."""

    def get_queryset(self) -> models.QuerySet[Any]:
        return uncached(super().get_queryset().using(DEFAULT_DB_ALIAS))


class Claimable(models.Model):
    """A row that one process at a time may hold. See `changes.claims`."""

    holder = models.CharField(max_length=16, blank=True)
    # When the claim was taken or last renewed, by the database's clock in microseconds.
    held_at = models.BigIntegerField(default=0)

    class Meta:
        abstract = True


class Claim(Claimable):
    """Work that one process at a time should do, such as a feed's next batch."""

    name = models.TextField(primary_key=True)

    objects: "models.Manager[Claim]" = Primary()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name


class Epoch(models.Model):
    """One unbroken history. A cursor is good only in the newest epoch that covers its feed."""

    token = models.CharField(max_length=16, unique=True, default=new_token)
    started_at = models.DateTimeField()
    started_by = models.CharField(max_length=150)
    reason = models.TextField()
    serves_test_events = models.BooleanField(default=False)
    # Empty for every feed.
    feed = models.CharField(max_length=40, blank=True, db_default="")
    # See `changes.recovery.lineage`.
    lineage = models.TextField(db_default="", editable=False)

    objects: "models.Manager[Epoch]" = Primary()

    class Meta:
        get_latest_by = "id"
        default_permissions = ("view",)
        permissions = (("rotate_epoch", "Can rotate the epoch"),)

    def __str__(self) -> str:
        return self.token


class Head(models.Model):
    """Where a feed ends. Whoever appends events locks this row."""

    feed = models.CharField(max_length=40, primary_key=True)
    position = models.BigIntegerField(default=0)
    tag = models.BigIntegerField(db_default=0)
    # Drawn anew whenever latest descriptions change, which shows that a draft may be outdated.
    revision = models.BigIntegerField(db_default=0)
    # The position and tag of the last event that pruning deleted.
    pruned = models.BigIntegerField(default=0)
    pruned_tag = models.BigIntegerField(db_default=0)
    # A history lost to a restore may have used positions up to here.
    reserved = models.BigIntegerField(default=0)
    # The sources whose existing records the feed knows, each with its `tables.form_of`, or ""
    # if it is no longer tracked. Null if the feed's events were stored before it had triggers.
    sources = UncheckedJSONField(null=True, default=dict)
    # A migrate counts as running until this time, in microseconds. A flag would outlive a crash.
    migrating_until = models.BigIntegerField(db_default=0)
    snapshot = models.SmallIntegerField(choices=Snapshot, db_default=0)
    # If the feed ends in extra events, the position before them. Other readers stop there.
    extras_after = models.BigIntegerField(null=True)
    # See `changes.backends.postgresql.watermark`.
    watermark = UncheckedJSONField(null=True)
    # The digest of the code that is in charge, and the time at which earlier code takes over unless
    # that code has checked in. See `changes.pipeline.deploys`.
    code = models.CharField(max_length=16, db_default="")
    yield_at = models.BigIntegerField(null=True)
    deploy = UncheckedJSONField(null=True)
    # When a held record is next due to be retried. Null if none is held.
    retry_at = models.BigIntegerField(null=True)
    # When held writes were last dropped, with a new epoch.
    dropped_at = models.BigIntegerField(null=True)
    # See `changes.pipeline.timeouts.TimeLimit.lost`.
    slow_seconds = UncheckedJSONField(null=True)
    # See `changes.capture.noticed`.
    reads = UncheckedJSONField(null=True)

    objects: "models.Manager[Head]" = Primary()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.feed

    def is_migrated(self, clock: int) -> bool:
        """Whether `migrate` has recorded the feed's sources, and none is running."""
        return self.sources is not None and clock >= self.migrating_until


class Rewrite(models.Model):
    """This tracked model's rows may have changed unseen, and readers are still to be told."""

    # The model's label and, if only one feed is concerned, "@" and its name.
    label = models.CharField(max_length=200, primary_key=True)
    # New with each note, so that a repair under way does not clear a later one.
    token = models.CharField(max_length=16, db_default="")
    # How many records its repair has compared. Null until that has begun.
    compared = models.BigIntegerField(null=True)

    objects: "models.Manager[Rewrite]" = Primary()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.label

    @classmethod
    def note(cls, label: str, feed: str = "") -> None:
        cls.objects.bulk_create(
            [cls(cls.label_of(label, feed), new_token())],
            update_conflicts=True,
            update_fields=["token", "compared"],
            unique_fields=["label"],
        )

    @staticmethod
    def label_of(model_label: str, feed: str) -> str:
        return f"{model_label}@{feed}" if feed else model_label

    @property
    def model_label(self) -> str:
        return self.label.partition("@")[0]

    def covers(self, label: str, feed: str) -> bool:
        return self.label in (label, self.label_of(label, feed))


class Status(Head):
    """Gives the status page an entry on the admin's home."""

    class Meta:
        proxy = True
        default_permissions = ()
        verbose_name_plural = "status"


class Audit(models.Model):
    """A snapshot feed's audits. See `changes.log.audits`."""

    feed = models.CharField(max_length=40, primary_key=True)
    # One is to begin as soon as none is under way.
    is_requested = models.BooleanField(default=False)
    # Of the one that is under way, and of the last that ended.
    progress = UncheckedJSONField(null=True)
    last = UncheckedJSONField(null=True)
    ended_at = models.BigIntegerField(null=True)

    objects: "models.Manager[Audit]" = Primary()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.feed

    @classmethod
    def request(cls, *feeds: str) -> None:
        cls.objects.bulk_create(
            [cls(feed, is_requested=True) for feed in feeds],
            update_conflicts=True,
            update_fields=["is_requested"],
            unique_fields=["feed"],
        )


class Fingerprint(models.Model):
    """How a watched table stood when it was last looked at. See `changes.install.drift`."""

    capture = models.CharField(max_length=24, primary_key=True)
    value = UncheckedJSONField()
    # Since when its triggers have been as they are, by the database's clock in microseconds.
    firing_since = models.BigIntegerField(db_default=0)

    objects: "models.Manager[Fingerprint]" = Primary()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.capture


class Event(models.Model):
    """Readers get `payload`; the other columns are for finding it."""

    uid = models.CharField("event id", max_length=30)
    feed = models.CharField(max_length=40)
    # Never null now, but `pg_restore --clean` of a format 1 dump fails unless it finds every index
    # that it drops. So `event_unnumbered` stays, and is always empty.
    position = models.BigIntegerField(null=True)
    # See `Cursor.tag`.
    tag = models.BigIntegerField(db_default=0)
    type = models.CharField(max_length=100)
    audience = models.CharField(max_length=7, choices=Audience)
    occurred_at = models.DateTimeField()
    # By the database's clock, in microseconds. Zero if only `position` is known.
    committed_at = models.BigIntegerField(db_default=0)
    # No foreign key: an event outlives its record.
    record_type = models.CharField(max_length=150)
    record_id = models.TextField()
    subject = models.TextField()
    scope_keys = models.TextField()
    payload = models.TextField()
    # Only scoped readers get it, as with the deletion sent when a record leaves a scope.
    scoped_only = models.BooleanField("only for scopes that it left", db_default=False)
    # For such a deletion, the scopes that keep the record. A reader of one of them does not get it.
    stays_in = models.TextField(db_default="")
    # "created", "updated" or "deleted". Empty in an event from before this column.
    change = models.CharField(max_length=7, db_default="")
    # The transaction of the write that caused it, which is zero on SQLite. Null if no write did.
    xact = models.BigIntegerField(null=True)
    # The `last` of its `Context`.
    context_at = models.BigIntegerField(null=True)

    objects: "models.Manager[Event]" = Primary()

    class Meta:
        default_permissions = ("view",)
        permissions = (("forget_record", "Can erase the events of a deleted or hidden record"),)
        constraints = (
            models.UniqueConstraint(
                fields=["feed", "position"], condition=NUMBERED, name="event_position"
            ),
        )
        indexes = (
            models.Index(
                fields=["feed", "id"], condition=Q(position__isnull=True), name="event_unnumbered"
            ),
            models.Index(fields=["record_id", "feed", "position"], name="event_record"),
            models.Index(
                fields=["subject", "feed", "position"],
                condition=NUMBERED & HAS_SUBJECT,
                name="event_subject",
            ),
            models.Index(UID_START, name="event_uid"),
            models.Index("type", "audience", "feed", BLOCK, name="event_kind"),
        )

    def __str__(self) -> str:
        return self.uid

    @property
    def recorded(self) -> datetime:
        """When it entered the feed. An imported event occurred long before."""
        return time_of(self.position or 0)


class Context(models.Model):
    """The context of a run of events, from the position `first` to `last`."""

    pk = models.CompositePrimaryKey("feed", "last")
    feed = models.CharField(max_length=40)
    first = models.BigIntegerField()
    last = models.BigIntegerField()
    # As the writer set it, so not always JSON.
    text = models.TextField()

    objects: "models.Manager[Context]" = Primary()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.feed} at {self.last}"


class ScopeEntry(models.Model):
    """The event at `position` is in the scope `key`, a digest of feed, scope name and value."""

    pk = models.CompositePrimaryKey("key", "position")
    key = models.UUIDField()
    position = models.BigIntegerField()

    objects: "models.Manager[ScopeEntry]" = Primary()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.key.hex} at {self.position}"


class OutboxRow(models.Model):
    """A write, or a request to look at a record, that numbering has yet to turn into events."""

    feed = models.CharField(max_length=40)
    source = models.TextField()
    # Empty for the source's own table; otherwise which parent's or related table was written.
    link = models.TextField()
    operation = models.CharField(max_length=8)
    # The row's primary key: as the database spells it or, for the stored record, as `keys.row_id`.
    row_key = models.TextField()
    # The row before and after, as JSON, and a digest of the columns that it then had.
    old_image = models.TextField()
    new_image = models.TextField()
    schema_hash = models.CharField(max_length=16, db_column="stamp")
    # The image may not be the row's last state: another trigger wrote it too.
    unsure = models.BooleanField()
    # JSON, once a signal has described the write.
    described = models.TextField()
    # The writer's transaction on PostgreSQL, and the database's clock in microseconds.
    xact = models.BigIntegerField()
    written = models.BigIntegerField()
    # See `changes.backends.postgresql.tickets`. Rows with none are numbered first, by id.
    ticket = models.BigIntegerField(db_default=0)
    # The id of its `HeldRecord`, or zero while it is in the queue. A held write has no ticket.
    held_by = models.BigIntegerField(db_default=0)
    # See `changes.context`.
    context = models.TextField(db_default="")

    objects: "models.Manager[OutboxRow]" = Primary()

    class Meta:
        db_table = "changes_outbox"
        default_permissions = ()
        indexes = (
            models.Index(fields=["feed", "held_by", "ticket", "id"], name="outbox_feed"),
            models.Index(fields=["row_key"], name="outbox_row"),
            models.Index(
                fields=["source"], condition=Q(operation="conflict"), name="outbox_conflict"
            ),
        )

    def __str__(self) -> str:
        return f"{self.operation} of {self.source} {self.row_key}"


class HeldRecord(models.Model):
    """A record that could not be described. Times are the database's, in microseconds."""

    # Between two retries.
    LONGEST_DELAY = 300 * SECOND

    # See `changes.pipeline.holds.id_of`.
    id = models.BigIntegerField(primary_key=True)
    feed = models.CharField(max_length=40)
    source = models.TextField("model")
    row_id = models.TextField("key")
    cause = models.SmallIntegerField(choices=Cause)
    error = models.TextField()
    since = models.BigIntegerField()
    # Since when the function has raised for a write to the record's own row. Null if it has not.
    raised_at = models.BigIntegerField(null=True)
    retry_at = models.BigIntegerField()
    # How often it has delayed a batch by running out of time.
    timeouts = models.SmallIntegerField()
    # Once readers have been told, by a deletion or an epoch: the last outbox id that this covers.
    given_up_through = models.BigIntegerField(null=True)

    objects: "models.Manager[HeldRecord]" = Primary()

    class Meta:
        default_permissions = ("view", "change")
        indexes = (
            models.Index(fields=["feed", "retry_at"], name="heldrecord_due"),
            models.Index(fields=["feed", "cause", "since"], name="heldrecord_cause"),
        )

    def __str__(self) -> str:
        return f"{self.source} {self.row_id[:200]!r}"


class Description(models.Model):
    """What readers were last told of a live record. Only numbering writes these."""

    pk = models.CompositePrimaryKey("feed", "source", "row_id")
    feed = models.CharField(max_length=40)
    source = models.TextField()
    # The record's primary key, and the key that its events carry.
    row_id = models.TextField()
    record_id = models.TextField()
    # The scopes that hold it.
    scope_keys = models.TextField()
    state = models.SmallIntegerField(choices=RecordState, db_default=0)
    # Of the function's answer for "created".
    digest = models.CharField(max_length=32)
    # See `changes.pipeline.tombstones`.
    tombstone_state = models.SmallIntegerField(choices=TombstoneState, db_default=0)
    tombstone = models.TextField()
    # Only for a record in the snapshot: the position and audience of its last event. The place is
    # below zero if the record is older than the snapshot, and joined it without an event.
    place = models.BigIntegerField(null=True)
    audience = models.CharField(max_length=7, db_default="")
    # That event's payload, if the events' table may not have it, as after pruning.
    event_copy = models.TextField(db_default="")

    objects: "models.Manager[Description]" = Primary()

    class Meta:
        default_permissions = ()
        indexes = (
            models.Index(
                fields=["feed", "place"], condition=Q(place__isnull=False), name="snapshot_place"
            ),
        )

    def __str__(self) -> str:
        return f"{self.source} {self.record_id}"


class SnapshotEntry(models.Model):
    """The description at `place` is in the scope `key`."""

    pk = models.CompositePrimaryKey("key", "place")
    key = models.UUIDField()
    place = models.BigIntegerField()
    feed = models.CharField(max_length=40)

    objects: "models.Manager[SnapshotEntry]" = Primary()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.key.hex} at {self.place}"


class TakeBack(models.Model):
    """Something was taken back, or given again. It holds ids only, and outlives a restore."""

    # The same in every copy of the database, which the id is not.
    token = models.CharField(max_length=16, unique=True, default=new_token)
    kind = models.CharField(max_length=60)
    record = models.TextField()
    # If this gives something again, the token of the row that took it back.
    reverses = models.CharField(max_length=16, blank=True)

    objects: "models.Manager[TakeBack]" = Primary()

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=["kind", "record"], name="takeback_record"),)

    def __str__(self) -> str:
        return f"{self.kind} of {self.record}"


class StateUse(models.Model):
    """A state that subscriptions' deliveries are noted in. See `changes.recovery.state_uses`."""

    token = models.CharField(max_length=16, primary_key=True)
    # By the database's clock, in microseconds.
    seen_at = models.BigIntegerField()

    objects: "models.Manager[StateUse]" = Primary()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.token


class Confirmation(models.Model):
    """An admin's confirmation page that has been submitted, and so cannot act again."""

    key = models.CharField(max_length=32, primary_key=True)
    at = models.DateTimeField(auto_now_add=True)
    operator = models.CharField(max_length=150)
    # Empty until the verb has ended.
    outcome = models.TextField(blank=True)

    objects: "models.Manager[Confirmation]" = Primary()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.key
