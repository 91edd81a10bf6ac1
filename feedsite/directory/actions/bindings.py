"""Actions on bindings."""

import json

from django.db.models import Q

from changes.errors import Refusal
from changes.recovery import takebacks
from changes.utils.ids import new_id
from changes.utils.text import one_line
from feedsite.directory import publishing
from feedsite.directory.actions import history, organizations
from feedsite.directory.actions.ownership import owner_of, owns
from feedsite.directory.actions.records import find, locked, move, require
from feedsite.directory.models import Binding, Claim, Delegation, Organization
from feedsite.directory.spiffe import bundles, names
from feedsite.directory.spiffe.describing import in_one_line
from feedsite.directory.suffixes import may_end_with

State = Binding.State
OPEN = (State.PENDING, State.ACTIVE, State.SUSPENDED)
BUNDLE_CHANGE = "bundle replaced"
BUNDLE_SET = "bundle set"


def bind(organization_id: str, trust_domain: str, data: bytes, *, test: bool = False) -> Binding:
    binding = Binding(id=new_id("bnd"), trust_domain=names.normalize(trust_domain), is_test=test)
    _take(binding, bundles.parse(data))
    with locked():
        binding.organization = find(Organization, organization_id)
        binding.save(force_insert=True)
        history.write(binding, "registered", f"SHA-256 {binding.bundle_sha256}.")
    return binding


@locked()
def activate(binding_id: str) -> Binding:
    binding = find(Binding, binding_id)
    require(binding, "activate", State.PENDING, State.SUSPENDED)
    if binding.is_bundle_outdated:
        raise Refusal(
            f"A restore gave {binding.pk} a bundle that had been replaced. Set its bundle first."
        )
    name = binding.trust_domain
    owner = owner_of(name)
    if owner is None or owner.organization_id != binding.organization_id:
        whose = f"it belongs to {owner.organization()}" if owner else "no verified claim covers it"
        raise Refusal(f"{binding.organization} does not own {name}: {whose}.")
    if rival := Binding.objects.filter(trust_domain=name, state=State.ACTIVE).first():
        if binding.is_test or not rival.is_test:
            raise Refusal(f"{name} has an active binding, {rival.pk}. Suspend or revoke it first.")
        with history.because(f"A real binding, {binding.pk}, was activated."):
            _change(rival, State.SUSPENDED)
    binding.verified_by = owner.claim.verified_by
    return _change(binding, State.ACTIVE)


def set_bundle(binding_id: str, data: bytes, *, reset_reason: str | None = None) -> Binding:
    """With `reset_reason`, this bundle's sequence becomes the one that later bundles must pass."""
    bundle = bundles.parse(data)
    with locked():
        binding = find(Binding, binding_id)
        require(binding, "set the bundle of", *OPEN)
        if reset_reason is not None:
            _reset_sequence(binding, bundle.sequence or 0, one_line(reset_reason, "reason"))
        return _set(binding, bundle)


def _reset_sequence(binding: Binding, sequence: int, reason: str) -> None:
    if sequence < int(binding.sequence):
        with history.because(reason):
            history.write(binding, "sequence reset", f"From {binding.sequence} to {sequence}.")
        binding.sequence = str(sequence)
        binding.save()


def set_own_bundle(key: str, binding_id: str, data: bytes) -> Binding:
    bundle = bundles.parse(data)
    with locked():
        # Under the lock, so that a key which has just been revoked changes nothing.
        organization = organizations.authenticate(key)
        binding = Binding.objects.filter(pk=binding_id).first()
        if not binding or binding.organization_id != organization.pk:
            if binding and publishing.is_public(binding):
                message = "This binding belongs to another organization."
                raise Refusal(message, code="forbidden", status=403)
            message = f"Your organization has no binding {binding_id[:80]!r}."
            raise Refusal(message, code="not_found", status=404)
        require(binding, "set the bundle of", *OPEN)
        # A pending binding publishes nothing, and may be waiting for its claim.
        if binding.version and not owns(organization.pk, binding.trust_domain):
            message = f"Your organization no longer owns {binding.trust_domain}."
            raise Refusal(message, code="forbidden", status=403)
        _check_newer(binding, bundle)
        with history.acting(history.By.KEY, organization.pk):
            return _set(binding, bundle)


def _check_newer(binding: Binding, bundle: bundles.Bundle) -> None:
    """Otherwise a host of theirs that is behind could undo a rotation."""
    has_had_one = binding.sequence != "0" or "spiffe_sequence" in json.loads(binding.bundle)
    is_higher = bundle.sequence is not None and bundle.sequence > int(binding.sequence)
    if has_had_one and not is_higher and any(bundles.difference(binding.bundle, bundle.text)):
        raise _older(
            f"its keys have changed, so its spiffe_sequence must be above {binding.sequence}."
        )


def check_sequence(binding: Binding, bundle: bundles.Bundle) -> None:
    if bundle.sequence is not None and bundle.sequence < int(binding.sequence):
        raise _older(
            f"its spiffe_sequence {bundle.sequence} is lower than {binding.sequence}, "
            "which this binding has had."
        )


def _older(problem: str) -> Refusal:
    message = f"The bundle is refused: {problem} An operator can reset the sequence."
    return Refusal(message, code="older_bundle", status=409)


def _set(binding: Binding, bundle: bundles.Bundle) -> Binding:
    if bundle.text == binding.bundle and not binding.is_bundle_outdated:
        return binding
    check_sequence(binding, bundle)
    takebacks.note(BUNDLE_CHANGE, [binding.pk])
    return _replace(binding, bundle)


@locked()
def copy_bundle(binding_id: str, source: Binding) -> Binding:
    """From the same binding in another database, which has checked it."""
    bundle = bundles.Bundle(source.bundle, source.bundle_sha256, int(source.sequence))
    return _replace(find(Binding, binding_id), bundle)


@locked()
def outdate_bundle(binding_id: str) -> None:
    binding = find(Binding, binding_id)
    binding.is_bundle_outdated = True
    binding.save()
    history.write(binding, "bundle outdated")
    if binding.state == State.ACTIVE:
        _change(binding, State.SUSPENDED)


@locked()
def suspend(binding_id: str) -> Binding:
    binding = find(Binding, binding_id)
    require(binding, "suspend", State.ACTIVE)
    return _change(binding, State.SUSPENDED)


@locked()
def revoke(binding_id: str) -> Binding:
    binding = find(Binding, binding_id)
    require(binding, "revoke", *OPEN)
    return _change(binding, State.REVOKED)


def under(domain: str) -> Q:
    exactly = Q(trust_domain=domain) | Q(trust_domain__endswith=f".{domain}")
    return may_end_with("trust_domain", domain) & exactly


def follow_ownership(grant: Claim | Delegation) -> None:
    """Suspend the bindings whose organization has lost their name by this change."""
    cause = f"Its organization lost the name: {grant.pk}, on {grant.domain}, is {grant.state}."
    active = Binding.objects.filter(under(grant.domain), state=State.ACTIVE)
    for binding in active.order_by("trust_domain"):
        owner = owner_of(binding.trust_domain)
        if owner is None or owner.organization_id != binding.organization_id:
            with history.because(cause):
                _change(binding, State.SUSPENDED)
        elif owner.claim.verified_by != binding.verified_by:
            # The event of the claim or delegation already tells readers to resolve again.
            Binding.objects.filter(pk=binding.pk).update(verified_by=owner.claim.verified_by)
            with history.because(f"Its name now rests on {owner.claim.pk}."):
                history.write(binding, f"verified by {owner.claim.verified_by}")


def _replace(binding: Binding, bundle: bundles.Bundle) -> Binding:
    removed, added = bundles.difference(binding.bundle, bundle.text)
    _take(binding, bundle)
    binding.is_bundle_outdated = False
    _publish(binding, binding.state)
    binding.save()
    detail = [f"Keys added: {len(added)}, removed: {len(removed)}."]
    for title, keys in (("Added", added), ("Removed", removed)):
        detail += [f"{title}: {in_one_line(keys)}."] if keys else []
    history.write(binding, BUNDLE_SET, " ".join([*detail, f"SHA-256 {bundle.sha256}."]))
    return binding


def _take(binding: Binding, bundle: bundles.Bundle) -> None:
    binding.bundle, binding.bundle_sha256 = bundle.text, bundle.sha256
    if bundle.sequence is not None:
        binding.sequence = str(bundle.sequence)


def _change(binding: Binding, state: str) -> Binding:
    _publish(binding, state)
    move(binding, state)
    return binding


def _publish(binding: Binding, state: str) -> None:
    if binding.version or state == State.ACTIVE:
        binding.turn = publishing.next_turn(binding.trust_domain)
        binding.version += 1
