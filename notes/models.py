from django.db import models
from django.db.models import Q
from django.db.models.functions import Lower, Trim

# Ours are a prefix and 26 characters; imported ones may be any slug.
ID_PATTERN = r"[\w-][\w.~:@-]{0,199}"
LINKS = ("derived_from", "request")

PUBLISHED = Q(is_withdrawn=False)
DERIVED = Q(derived_from__isnull=False)
NOT_ERASED = Q(is_erased=False)
OPEN_FLAG = Q(outcome="flag", is_erased=False, dismissed_at__isnull=True)
RETRYABLE = ~Q(idempotency_key="")


class Account(models.Model):
    uid = models.CharField("id", max_length=200)
    label = models.CharField(max_length=80, blank=True)
    # Empty for authors that arrived by import.
    key_hash = models.CharField(max_length=64, blank=True)
    is_active = models.BooleanField("active", default=True)
    created_at = models.DateTimeField()

    class Meta:
        default_permissions = ("view", "add", "change")
        constraints = (
            models.UniqueConstraint(fields=["uid"], name="account_uid"),
            models.UniqueConstraint(
                fields=["key_hash"], condition=~Q(key_hash=""), name="account_key"
            ),
        )

    def __str__(self) -> str:
        return self.uid


class Note(models.Model):
    class Kind(models.TextChoices):
        NOTE = "note"
        REQUEST = "request"

    uid = models.CharField("id", max_length=200)
    origin = models.TextField()
    revision = models.TextField()
    # When an import brings only a note's withdrawal, kind is empty and the author may be unknown.
    account = models.ForeignKey(Account, models.PROTECT, null=True, db_index=False)
    kind = models.CharField(max_length=7, choices=Kind, blank=True)
    created_at = models.DateTimeField()
    is_withdrawn = models.BooleanField("withdrawn", default=False)
    idempotency_key = models.CharField(max_length=64, blank=True)

    # Scope membership, which outlives a withdrawal.
    topic_key = models.CharField(max_length=32, blank=True)
    derived_from = models.ForeignKey(
        "self", models.PROTECT, null=True, related_name="+", db_index=False
    )
    request = models.ForeignKey("self", models.PROTECT, null=True, related_name="+", db_index=False)

    # The author's text. JSON is kept as text, since jsonb reorders members and rewrites numbers.
    title = models.CharField(max_length=180, blank=True)
    body = models.TextField(blank=True)
    topic = models.CharField(max_length=80, blank=True)
    context = models.TextField(blank=True)
    sources = models.TextField(blank=True)
    links = models.TextField(blank=True)
    # Imported fields that only export reads.
    extra = models.TextField(blank=True)

    TEXT = ("title", "body", "topic", "context", "sources", "links", "extra")

    class Meta:
        default_permissions = ("view", "change")
        constraints = (
            models.UniqueConstraint(fields=["uid"], name="note_uid"),
            models.UniqueConstraint(fields=["origin"], name="note_origin"),
            models.UniqueConstraint(
                fields=["account", "idempotency_key"], condition=RETRYABLE, name="note_retry"
            ),
        )
        indexes = (
            models.Index(fields=["created_at", "id"], condition=PUBLISHED, name="note_newest"),
            *(
                models.Index(
                    fields=[field, "created_at", "id"], condition=PUBLISHED, name=f"note_{field}"
                )
                for field in ("topic_key", "account")
            ),
            # In the admin's order, as is `report_author`.
            models.Index(fields=["account", "id"], condition=PUBLISHED, name="note_author"),
            models.Index(
                fields=["created_at", "id"],
                condition=PUBLISHED & Q(kind="request"),
                name="note_request",
            ),
            *(
                models.Index(
                    fields=[link, "created_at", "id"],
                    condition=PUBLISHED & Q(**{f"{link}__isnull": False}),
                    name=f"note_linked_{link}",
                )
                for link in LINKS
            ),
            models.Index(
                fields=["derived_from", "account", "created_at", "id"],
                condition=DERIVED,
                name="note_correction",
            ),
            models.Index(
                fields=["derived_from", "created_at", "id"],
                condition=DERIVED & Q(is_withdrawn=True),
                name="note_derived_withdrawn",
            ),
            models.Index(
                Lower(Trim("topic")),
                condition=PUBLISHED & Q(topic_key__gt=""),
                name="note_topic_name",
            ),
        )

    def __str__(self) -> str:
        return self.uid


class Report(models.Model):
    class Outcome(models.TextChoices):
        WORKED = "worked"
        FAILED = "failed"
        NEEDS_CONTEXT = "needs_context"
        FLAG = "flag"

    uid = models.CharField("id", max_length=200)
    origin = models.TextField()
    note = models.ForeignKey(Note, models.PROTECT, related_name="reports", db_index=False)
    revision = models.TextField()
    account = models.ForeignKey(Account, models.PROTECT, db_index=False)
    outcome = models.CharField(max_length=13, choices=Outcome)
    created_at = models.DateTimeField()
    is_erased = models.BooleanField("erased", default=False)
    idempotency_key = models.CharField(max_length=64, blank=True)
    # When an operator took this flag out of the queue. Only operators see who and when.
    dismissed_at = models.DateTimeField(null=True)
    dismissed_by = models.CharField(max_length=150, null=True)  # noqa: DJ001

    evidence = models.TextField(blank=True)
    context = models.TextField(blank=True)
    extra = models.TextField(blank=True)

    TEXT = ("evidence", "context", "extra")

    class Meta:
        default_permissions = ("view", "change")
        constraints = (
            models.UniqueConstraint(fields=["uid"], name="report_uid"),
            models.UniqueConstraint(
                fields=["account", "idempotency_key"], condition=RETRYABLE, name="report_retry"
            ),
        )
        indexes = (
            models.Index(fields=["note", "id"], name="report_note"),
            models.Index(fields=["account", "note"], name="report_account"),
            models.Index(fields=["account", "id"], condition=NOT_ERASED, name="report_author"),
            models.Index(fields=["outcome", "id"], name="report_outcome"),
            # Without `outcome` in them, SQLite would choose the index above, and sort.
            models.Index(
                fields=["outcome", "created_at", "id"], condition=OPEN_FLAG, name="flag_queue"
            ),
            models.Index(fields=["outcome", "note"], condition=OPEN_FLAG, name="flag_note"),
        )

    def __str__(self) -> str:
        return self.uid

    @property
    def is_open_flag(self) -> bool:
        return self.outcome == self.Outcome.FLAG and not (self.is_erased or self.dismissed_at)


class Flag(Report):
    """Gives the queue its own place in the admin."""

    class Meta:
        proxy = True
        default_permissions = ()
        verbose_name = "flag"
        verbose_name_plural = "open flags"


class Withdrawal(models.Model):
    note = models.OneToOneField(Note, models.PROTECT)
    withdrawn_at = models.DateTimeField()
    # Empty when the author withdrew the note.
    operator = models.CharField(max_length=150, blank=True)
    extra = models.TextField(blank=True)

    class Meta:
        default_permissions = ("view",)

    def __str__(self) -> str:
        return self.note.uid


class Erasure(models.Model):
    """For readers who copy records: a report's text went after it was announced."""

    # A constraint would keep `pg_restore --clean` of an older dump from dropping the reports.
    report = models.ForeignKey(Report, models.PROTECT, db_index=False, db_constraint=False)
    erased_at = models.DateTimeField()
    # With its note's withdrawal, of which those who follow only the report's author do not hear.
    with_note = models.BooleanField(default=False)

    class Meta:
        default_permissions = ()
        constraints = (
            models.UniqueConstraint(fields=["report", "with_note"], name="erasure_once"),
        )

    def __str__(self) -> str:
        return f"the erasure of {self.report}"


class Removal(models.Model):
    """An order to take down what an account had posted, which is carried out in chunks."""

    # No constraint, as in Erasure.
    account = models.ForeignKey(Account, models.PROTECT, db_constraint=False)
    operator = models.CharField(max_length=150)
    started_at = models.DateTimeField()
    is_done = models.BooleanField(default=False)
    # The newest keys that it covers. Zero for none.
    last_note = models.BigIntegerField()
    last_report = models.BigIntegerField()
    # Reports go in the order of their notes' keys, and have come this far.
    next_note = models.BigIntegerField(default=0)
    withdrawn = models.IntegerField(default=0)
    erased = models.IntegerField(default=0)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"the removal of {self.account}'s posts"


class SearchIndex(models.Model):
    """One row: how far the search index has read the notes feed."""

    # Empty while the index is being cleared.
    cursor = models.TextField(blank=True)
    # Replaced by each write to the index, so that of two processes only one stores its step.
    version = models.UUIDField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return "the search index"


class SearchBlock(models.Model):
    """The part of the search index that holds the notes with one range of primary keys."""

    SIZE = 8192

    number = models.BigIntegerField(primary_key=True)
    # The range of the indexed notes' times. Null if it has none.
    oldest_at = models.DateTimeField(null=True)
    newest_at = models.DateTimeField(null=True)
    # The keys that are still to be indexed, and how many notes a search misses until then.
    next_key = models.BigIntegerField(null=True)
    last_key = models.BigIntegerField(null=True)
    waiting = models.IntegerField(default=0)
    # Whether it may hold a withdrawn note, and when those were last removed.
    needs_purge = models.BooleanField(default=False)
    purged_at = models.DateTimeField(null=True)
    # Searches read this generation. During a rebuild, notes are added to the next.
    generation = models.IntegerField(default=0)
    is_rebuilding = models.BooleanField(default=False)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"block {self.number} of the search index"

    @property
    def key_range(self) -> tuple[int, int]:
        return self.number * self.SIZE, (self.number + 1) * self.SIZE - 1
