from django.db import models
from django.db.models import Q

from changes.models import Epoch
from feedsite.directory.suffixes import ReversedEnd

CHALLENGE_LABEL = "_feedsite-challenge"


class Record(models.Model):
    id = models.CharField(max_length=30, primary_key=True)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        abstract = True
        default_permissions = ("view", "add", "change")

    def __str__(self) -> str:
        return self.id


class Organization(Record):
    name = models.CharField(max_length=200)
    # Of the key with which it sets its own bundles. Empty if it has none.
    key_hash = models.CharField(max_length=64, blank=True, db_default="", default="")

    class Meta(Record.Meta):
        constraints = (
            models.UniqueConstraint(
                fields=["key_hash"], condition=~Q(key_hash=""), name="organization_key"
            ),
        )

    def __str__(self) -> str:
        return f"{self.name} ({self.id})"


class Claim(Record):
    class State(models.TextChoices):
        PENDING = "pending"
        VERIFIED = "verified"
        LAPSED = "lapsed"
        REVOKED = "revoked"

    organization = models.ForeignKey(Organization, models.PROTECT)
    domain = models.CharField(max_length=255, db_index=True)
    state = models.CharField(max_length=9, choices=State, default=State.PENDING)
    txt_value = models.CharField("TXT value", max_length=100)
    # "dns" or "operator". Empty while the claim has never been public.
    verified_by = models.CharField(max_length=8, blank=True)
    verified_at = models.DateTimeField(null=True)
    reason = models.TextField("operator's reason", blank=True)
    recheck_at = models.DateTimeField("next recheck", null=True, db_index=True)
    absent_since = models.DateTimeField("TXT record absent since", null=True)

    class Meta(Record.Meta):
        constraints = (
            models.UniqueConstraint(
                fields=["domain"], condition=Q(state="verified"), name="one_verified_claim"
            ),
        )

    @property
    def txt_name(self) -> str:
        return f"{CHALLENGE_LABEL}.{self.domain}"


class Delegation(Record):
    class State(models.TextChoices):
        ACTIVE = "active"
        REVOKED = "revoked"

    claim = models.ForeignKey(Claim, models.PROTECT, related_name="delegations")
    organization = models.ForeignKey(Organization, models.PROTECT)
    domain = models.CharField(max_length=255, db_index=True)
    state = models.CharField(max_length=9, choices=State, default=State.ACTIVE)

    class Meta(Record.Meta):
        constraints = (
            models.UniqueConstraint(
                fields=["domain"], condition=Q(state="active"), name="one_active_delegation"
            ),
        )


class Binding(Record):
    class State(models.TextChoices):
        PENDING = "pending"
        ACTIVE = "active"
        SUSPENDED = "suspended"
        REVOKED = "revoked"

    organization = models.ForeignKey(Organization, models.PROTECT)
    trust_domain = models.CharField(max_length=255, db_index=True)
    state = models.CharField(max_length=9, choices=State, default=State.PENDING)
    is_test = models.BooleanField("test", default=False)
    # The canonical text. As jsonb it would not keep the bytes that were hashed.
    bundle = models.TextField()
    bundle_sha256 = models.CharField("bundle SHA-256", max_length=43)
    # A restore has brought back a bundle that had been replaced, and the newer one is not known.
    is_bundle_outdated = models.BooleanField(
        "bundle outdated by a restore", db_default=False, default=False
    )
    # The highest spiffe_sequence since any reset, as text because it may exceed a bigint.
    sequence = models.CharField(max_length=20, default="0")
    # Zero while the binding has never been public.
    version = models.PositiveIntegerField(default=0)
    # Rises with each published change of one trust domain's bindings. See `publishing.next_turn`.
    turn = models.BigIntegerField(default=0)
    verified_by = models.CharField(max_length=8, blank=True)

    class Meta(Record.Meta):
        constraints = (
            models.UniqueConstraint(
                fields=["trust_domain"], condition=Q(state="active"), name="one_active_binding"
            ),
        )
        indexes = (
            models.Index(ReversedEnd("trust_domain"), name="binding_suffix"),
            # For the admin's filter. One index on the state could tempt SQLite in other queries.
            *(
                models.Index(fields=["id"], condition=Q(state=state), name=f"binding_{state}")
                for state in ("pending", "suspended", "revoked")
            ),
        )


class HistoryEntry(models.Model):
    """For operators only. It outlives the feed's retention."""

    class By(models.TextChoices):
        OPERATOR = "operator"
        COMMAND = "command"
        KEY = "key"
        RECHECK = "recheck"
        RESTORE = "restore"
        # Python that calls an action itself, or a release that kept no history.
        UNKNOWN = "unknown"

    # No foreign key: it may be any kind of record.
    record = models.CharField(max_length=30)
    at = models.DateTimeField()
    change = models.CharField(max_length=40)
    detail = models.TextField(blank=True)
    by = models.CharField(max_length=8, choices=By)
    # The operator's, or the id of the organization whose key it was.
    name = models.CharField(max_length=150, blank=True)
    reason = models.TextField(blank=True)

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=["record", "id"], name="history_record"),)

    def __str__(self) -> str:
        return f"{self.record} {self.change}"


class Lock(models.Model):
    """The one row that every action locks."""

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return "the directory's lock"


class Placeholder(models.Model):
    """One row: the X.509 authority that is served for a name that has none."""

    # A public key of a bundle, as JSON.
    key = models.TextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return "the placeholder authority"


class SigningKey(models.Model):
    epoch = models.OneToOneField(Epoch, models.PROTECT, primary_key=True)
    private_pem = models.TextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"the key of epoch {self.pk}"
