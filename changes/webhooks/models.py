from functools import cached_property
from urllib.parse import urlencode

from django.db import models
from django.utils import timezone

from changes.feeds import registry
from changes.models import Primary
from changes.recovery.identity import accepted
from changes.utils.fields import UncheckedJSONField

COPIED = (
    "This database is a copy of the one where the webhook ran, or SECRET_KEY differs."
    " Resume the webhook only if this is now the real database."
)
SECRET_FIELDS = ("secret", "old_secret", "rolled_at", "older_secrets")


class Webhook(models.Model):
    """Times that are whole numbers are by the database's clock, in microseconds."""

    id = models.CharField(max_length=30, primary_key=True)
    feed = models.CharField(max_length=40)
    url = models.TextField("URL")
    scope = models.TextField(blank=True)
    scope_value = models.TextField(blank=True)
    scope_key = models.UUIDField(null=True)
    created_at = models.DateTimeField(default=timezone.now)
    # Why an operator or its failures paused it. Empty if neither did.
    paused = models.TextField(blank=True)
    # The database where it may send. See `changes.recovery.identity`.
    identity = models.CharField(max_length=32, db_default="")

    # Empty if a restore has lost it.
    secret = models.CharField(max_length=60, blank=True)
    # The one before, and when it was replaced. See `changes.webhooks.signing`.
    old_secret = models.CharField(max_length=60, blank=True)
    rolled_at = models.BigIntegerField(default=0)
    # The same pair for each earlier one that still signed at that time, newest first.
    older_secrets = UncheckedJSONField(default=list, db_default=[])

    # Where to read on, and that cursor's position.
    cursor = models.TextField()
    position = models.BigIntegerField()
    # The cursor of the last message that the receiver took. Hidden events may lie between the two.
    previous_cursor = models.TextField()
    # An order to resync that goes before any event. Stored, so that each retry says the same.
    owed = models.TextField(blank=True)
    # That order's sequence, or else that of the last message that the receiver took.
    sequence = models.BigIntegerField(db_default=0)

    # The worker that is sending, and when it last said so.
    holder = models.CharField(max_length=16, blank=True)
    held_at = models.BigIntegerField(default=0)

    # Since the last success.
    failures = models.IntegerField(default=0)
    failing_since = models.BigIntegerField(default=0)
    retry_at = models.BigIntegerField(default=0)

    last_error = models.TextField(blank=True)
    # Zero if it is not known.
    last_error_at = models.BigIntegerField(default=0, db_default=0)
    # Newest first, each as its time, the message's type, the outcome and its milliseconds.
    attempts = UncheckedJSONField(default=list)

    objects: "models.Manager[Webhook]" = Primary()

    class Meta:
        db_table = "changes_webhook"
        default_permissions = ("view", "add", "change")

    def __str__(self) -> str:
        return self.id

    @property
    def state(self) -> str:
        if self.feed not in registry:
            return "no feed"
        return "paused" if self.paused_because else "failing" if self.failures else "active"

    @property
    def next_retry(self) -> int:
        """Zero unless it is failing."""
        return self.retry_at if self.state == "failing" else 0

    @property
    def paused_because(self) -> str:
        """Empty unless it is paused. A copy says so first, since `resume` would end both pauses."""
        copied = COPIED if self.identity not in self._accepted_identities else ""
        return f"{copied} {self.paused}".strip()

    @cached_property
    def _accepted_identities(self) -> list[str]:
        return accepted()

    @property
    def scope_query(self) -> str:
        return urlencode({self.scope: self.scope_value} if self.scope else {})
