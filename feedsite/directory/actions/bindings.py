"""Actions on bindings."""

from django.db.models import Max, Q

from changes.errors import Refusal
from changes.recovery import takebacks
from changes.utils.ids import new_id
from feedsite.directory.actions.ownership import owner_of
from feedsite.directory.actions.records import find, locked, move, require
from feedsite.directory.models import Binding, Organization
from feedsite.directory.spiffe import bundles, names

State = Binding.State
OPEN = (State.PENDING, State.ACTIVE, State.SUSPENDED)
BUNDLE_CHANGE = "bundle replaced"


def bind(organization_id: str, trust_domain: str, data: bytes, *, test: bool = False) -> Binding:
    binding = Binding(id=new_id("bnd"), trust_domain=names.normalize(trust_domain), is_test=test)
    _take(binding, bundles.parse(data))
    with locked():
        binding.organization = find(Organization, organization_id)
        binding.save(force_insert=True)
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
        whose = f"it belongs to {owner.organization_id}" if owner else "no verified claim covers it"
        raise Refusal(f"{binding.organization_id} does not own {name}: {whose}.")
    if rival := Binding.objects.filter(trust_domain=name, state=State.ACTIVE).first():
        if binding.is_test or not rival.is_test:
            raise Refusal(f"{name} has an active binding, {rival.pk}. Suspend or revoke it first.")
        _change(rival, State.SUSPENDED)
    binding.verified_by = owner.claim.verified_by
    return _change(binding, State.ACTIVE)


def set_bundle(binding_id: str, data: bytes) -> Binding:
    bundle = bundles.parse(data)
    with locked():
        binding = find(Binding, binding_id)
        require(binding, "set the bundle of", *OPEN)
        if bundle.text == binding.bundle and not binding.is_bundle_outdated:
            return binding
        if bundle.sequence is not None and bundle.sequence < int(binding.sequence):
            raise Refusal(
                f"The bundle is refused: its spiffe_sequence {bundle.sequence} is lower than "
                f"{binding.sequence}, which this binding has had."
            )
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
    if binding.state == State.ACTIVE:
        _change(binding, State.SUSPENDED)
    else:
        binding.save()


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


def follow_ownership(domain: str) -> None:
    """Suspend the bindings at or under a name that their organization has just lost."""
    under = Q(trust_domain=domain) | Q(trust_domain__endswith=f".{domain}")
    for binding in Binding.objects.filter(under, state=State.ACTIVE).order_by("trust_domain"):
        owner = owner_of(binding.trust_domain)
        if owner is None or owner.organization_id != binding.organization_id:
            _change(binding, State.SUSPENDED)
        elif owner.claim.verified_by != binding.verified_by:
            # The event of the claim or delegation already tells readers to resolve again.
            Binding.objects.filter(pk=binding.pk).update(verified_by=owner.claim.verified_by)


def _replace(binding: Binding, bundle: bundles.Bundle) -> Binding:
    _take(binding, bundle)
    binding.is_bundle_outdated = False
    return _change(binding, binding.state)


def _take(binding: Binding, bundle: bundles.Bundle) -> None:
    binding.bundle, binding.bundle_sha256 = bundle.text, bundle.sha256
    if bundle.sequence is not None:
        binding.sequence = str(bundle.sequence)


def _change(binding: Binding, state: str) -> Binding:
    if binding.version or state == State.ACTIVE:
        siblings = Binding.objects.filter(trust_domain=binding.trust_domain)
        binding.turn = siblings.aggregate(last=Max("turn"))["last"] + 1
        binding.version += 1
    move(binding, state)
    return binding
