"""Organizations, and the keys with which they set their own bundles."""

from changes.errors import Refusal
from changes.recovery import takebacks
from changes.utils.ids import new_id
from changes.utils.text import one_line
from feedsite.directory.actions import history
from feedsite.directory.actions.records import find, locked
from feedsite.directory.models import Organization
from notes.utils import keys

KEY_CHANGE = "organization key replaced"


@locked()
def add(name: str) -> Organization:
    organization = Organization.objects.create(id=new_id("org"), name=one_line(name, "name", 200))
    history.write(organization, "added", organization.name)
    return organization


@locked()
def rename(organization_id: str, name: str) -> Organization:
    organization = find(Organization, organization_id)
    if (name := one_line(name, "name", 200)) != organization.name:
        history.write(organization, "renamed", f"From {organization.name} to {name}.")
        organization.name = name
        organization.save()
    return organization


@locked()
def issue_key(organization_id: str) -> tuple[Organization, str]:
    """Any earlier key stops working."""
    organization, key = find(Organization, organization_id), keys.new("orgkey")
    takebacks.note(KEY_CHANGE, [organization.pk])
    return set_key_hash(organization, keys.digest(key)), key


@locked()
def revoke_key(organization_id: str) -> Organization:
    if not (organization := find(Organization, organization_id)).key_hash:
        raise Refusal(f"{organization} has no key.")
    takebacks.note(KEY_CHANGE, [organization.pk])
    return set_key_hash(organization, "")


def set_key_hash(organization: Organization, key_hash: str) -> Organization:
    organization.key_hash = key_hash
    organization.save()
    history.write(organization, "key issued" if key_hash else "key revoked")
    return organization


def authenticate(key: str) -> Organization:
    holders = Organization.objects.filter(key_hash=keys.digest(key)).exclude(key_hash="")
    if organization := holders.first():
        return organization
    raise keys.unauthorized(
        "This is no organization's key." if key else "Send your key: Authorization: Bearer KEY."
    )
