from django.conf import settings
from django.db import models

HAS_WITHDRAWN = settings.SOAK["declaration"] != "narrow"
FOR_EVER = 1e18


class Record(models.Model):
    id = models.IntegerField(primary_key=True)
    customer = models.IntegerField()
    # Unique, and it names its customer. Once hidden, it is replaced before the record is shown.
    text = models.TextField()
    hidden = models.BooleanField(db_default=False)
    amount = models.IntegerField(db_default=0)
    # Like `withdrawn`, by the machine's monotonic clock, and from before the commit.
    written = models.FloatField(db_default=0)
    unread = models.IntegerField(db_default=0)
    if HAS_WITHDRAWN:
        withdrawn = models.FloatField(db_default=0)

    class Meta:
        abstract = True

    def hidden_since(self):
        """No rollback excuses showing a `hidden` text, since every release knows that column."""
        return FOR_EVER if self.hidden else getattr(self, "withdrawn", 0)


class Article(Record):
    pass


class Memo(Record):
    pass


class Entry(Record):
    """Partitioned on PostgreSQL."""


class Folder(Record):
    pass


class Item(Record):
    """There are many, which only the faults write to."""


class Sheet(models.Model):
    id = models.AutoField(primary_key=True)
    folder = models.ForeignKey(Folder, models.CASCADE, related_name="sheets")
    text = models.TextField()


class Counter(models.Model):
    id = models.IntegerField(primary_key=True)
    # Each write adds one, so a reader can tell what it has missed.
    step = models.IntegerField(db_default=0)

    class Meta:
        abstract = True


class Account(Counter):
    pass


class Meter(Counter):
    """Like `Item`, for the ledger. None has an account's id."""
