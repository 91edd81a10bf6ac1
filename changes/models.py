import secrets

from django.db import models
from django.db.models import Q

NUMBERED = Q(position__isnull=False)


class Audience(models.TextChoices):
    PUBLIC = "public"
    TEST = "test"
    PRIVATE = "private"


def new_token() -> str:
    return secrets.token_hex(8)


class Epoch(models.Model):
    """One unbroken history. The newest row is current, and a cursor is good only in its own."""

    token = models.CharField(max_length=16, unique=True, default=new_token)
    started_at = models.DateTimeField()
    started_by = models.CharField(max_length=150)
    reason = models.TextField()
    serves_test_events = models.BooleanField(default=False)

    class Meta:
        get_latest_by = "id"
        default_permissions = ("view",)
        permissions = (("rotate_epoch", "Can rotate the epoch"),)

    def __str__(self) -> str:
        return self.token


class Head(models.Model):
    """Where a feed ends. Whoever hands out positions locks this row."""

    feed = models.CharField(max_length=40, primary_key=True)
    position = models.BigIntegerField(default=0)
    # The last position that pruning deleted.
    pruned = models.BigIntegerField(default=0)
    # A history lost to a restore may have used positions up to here.
    reserved = models.BigIntegerField(default=0)
    baselined = models.BooleanField(default=False)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.feed


class Rewrite(models.Model):
    """A migration changed this tracked model's rows, and readers are still to be told."""

    label = models.CharField(max_length=150, primary_key=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.label


class Event(models.Model):
    """Readers get `payload`; the other columns are for finding it."""

    uid = models.CharField("event id", max_length=30)
    feed = models.CharField(max_length=40)
    # Null until the event has committed and been numbered.
    position = models.BigIntegerField(null=True)
    type = models.CharField(max_length=100)
    audience = models.CharField(max_length=7, choices=Audience)
    occurred_at = models.DateTimeField()
    # No foreign key: an event outlives its record.
    record_type = models.CharField(max_length=150)
    record_id = models.TextField()
    subject = models.TextField()
    scope_keys = models.TextField()
    payload = models.TextField()

    class Meta:
        default_permissions = ("view",)
        constraints = (
            models.UniqueConstraint(
                fields=["feed", "position"], condition=NUMBERED, name="event_position"
            ),
        )
        # Numbering rewrites the row, so an index limited to numbered rows is written once.
        indexes = (
            models.Index(
                fields=["feed", "id"], condition=Q(position__isnull=True), name="event_unnumbered"
            ),
            models.Index(fields=["record_id", "feed", "position"], name="event_record"),
            *(
                models.Index(fields=[*by, "feed", "position"], condition=NUMBERED, name=name)
                for name, by in [
                    ("event_uid", ["uid"]),
                    ("event_subject", ["subject"]),
                    ("event_kind", ["type", "audience"]),
                ]
            ),
        )

    def __str__(self) -> str:
        return self.uid


class ScopeEntry(models.Model):
    """The event at `position` is in the scope `key`, a digest of feed, scope name and value."""

    pk = models.CompositePrimaryKey("key", "position")
    key = models.UUIDField()
    position = models.BigIntegerField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.key.hex} at {self.position}"
