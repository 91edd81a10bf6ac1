from typing import Any, ClassVar

from django.db import models
from django.db.models import Q

from changes.errors import Refusal
from changes.feeds import registry
from changes.models import Head
from changes.subscriptions.models import BaseSubscription
from changes.utils import sql
from changes.utils.fields import UncheckedJSONField

SECRET_FIELDS = ("secret", "old_secret", "rolled_at", "older_secrets")


class Webhook(BaseSubscription):
    kind = "webhook"
    workers: ClassVar[dict[str, str]] = {kind: "changes.webhooks.worker.WebhookWorker"}
    pause_takeback = "webhook paused"
    reloaded = ("paused", *SECRET_FIELDS)

    id = models.CharField(max_length=30, primary_key=True)
    url = models.TextField("URL")
    # The most events in one `feed.batch`. Zero if each is a message of its own.
    batch = models.IntegerField(default=0, db_default=0)
    # Whether the snapshot follows each order to resync.
    wants_snapshot = models.BooleanField(default=False, db_default=False)

    # Empty if a restore has lost the secret.
    secret = models.CharField(max_length=60, blank=True)
    # The previous secret, and when it was replaced. See `changes.webhooks.signatures`.
    old_secret = models.CharField(max_length=60, blank=True)
    rolled_at = models.BigIntegerField(default=0)
    # The same pair for each earlier secret that still signed at `rolled_at`, newest first.
    older_secrets = UncheckedJSONField(default=list, db_default=[])

    # The cursor of the last accepted message. Hidden events may lie between this and `cursor`.
    previous_cursor = models.TextField()
    # The highest sequence that is known to have been used. See `changes.webhooks.messages`.
    sequence = models.BigIntegerField(db_default=0)
    # The id of the batch or snapshot record that has `sequence`, and the position or place of its
    # last event. Empty once the receiver has accepted that message.
    begun = UncheckedJSONField(default=list, db_default=[])
    # Newest first, each as its time, the message's type, the outcome and its milliseconds.
    attempts = UncheckedJSONField(default=list)

    class Meta:
        db_table = "changes_webhook"
        default_permissions = ("view", "add", "change")

    @classmethod
    def runnable(cls) -> Q:
        return Q(feed__in=list(registry))

    @property
    def obstacle(self) -> str:
        return "" if self.feed in registry else "no feed"

    @property
    def target(self) -> str:
        return self.url

    @property
    def batch_size(self) -> int:
        return self.batch or 1

    @property
    def resyncs_with_snapshot(self) -> bool:
        return self.wants_snapshot and super().resyncs_with_snapshot

    def values_to_start_anew(self, start: str = "") -> dict[str, Any]:
        """Raise the sequence above every message's so far, even in a history that was lost."""
        positions = Head.objects.values_list("position", "reserved").get(feed=self.feed)
        # Skip one: the receiver may have accepted the next message, though no answer came.
        values = {"sequence": int(max(self.sequence + 1, *positions, sql.clock())) + 1, "begun": []}
        return values | ({"wants_snapshot": True} if start == "snapshot" else {})

    def check_resumable(self) -> None:
        if not self.secret:
            raise Refusal(f"A restore has lost the secret of {self}. Roll its secret first.")
