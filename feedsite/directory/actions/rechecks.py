"""Lapses claims whose TXT record has gone."""

import logging
from collections.abc import Iterable
from datetime import timedelta

from django.utils import timezone

from feedsite.directory.actions import challenges, claims, history
from feedsite.directory.actions.records import locked
from feedsite.directory.models import Claim

logger = logging.getLogger(__name__)

GRACE = timedelta(days=7)
OUTCOMES = ("present", "absent", "lapsed", "failed")


def recheck(chosen: Iterable[Claim] | None = None) -> dict[str, list[str]]:
    """The ids of these DNS claims, or of all, by outcome."""
    outcomes: dict[str, list[str]] = {outcome: [] for outcome in OUTCOMES}
    for claim in Claim.objects.filter(recheck_at__isnull=False) if chosen is None else chosen:
        if claim.recheck_at:
            outcomes[_recheck(claim)].append(claim.pk)
    return outcomes


def recheck_due() -> None:
    for claim in Claim.objects.filter(recheck_at__lte=timezone.now()):
        # Of all the workers that found it due, only one can move its date.
        due = Claim.objects.filter(pk=claim.pk, recheck_at=claim.recheck_at)
        if due.update(recheck_at=timezone.now() + claims.RECHECK_EVERY):
            _recheck(claim)


def is_overdue(claim: Claim) -> bool:
    return bool(claim.absent_since and claim.absent_since <= timezone.now() - GRACE)


def _recheck(claim: Claim) -> str:
    try:
        with history.acting(history.By.RECHECK):
            return look_again(claim)
    except challenges.LookupFailed as failure:
        logger.warning("%s", failure)
        return "failed"


def look_again(claim: Claim) -> str:
    """Raises LookupFailed."""
    present = challenges.is_published(claim.txt_name, claim.txt_value)
    now = timezone.now()
    with locked():
        # It may have been revoked, or verified anew, during the lookup.
        same = Claim.objects.filter(
            pk=claim.pk, state=Claim.State.VERIFIED, verified_at=claim.verified_at
        )
        if not present and same.filter(absent_since__lte=now - GRACE).exists():
            with history.because(f"Its TXT record has been absent for {GRACE.days} days."):
                claims.end_claim(claim.pk, Claim.State.LAPSED)
            return "lapsed"
        if same.filter(absent_since__isnull=not present).update(
            absent_since=None if present else now
        ):
            history.write(claim, f"TXT record {'back' if present else 'absent'}")
    return "present" if present else "absent"
