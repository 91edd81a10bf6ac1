"""Records as the public sees them, which is an allow-list, and as operators do."""

from typing import Any

from changes.utils.times import format_time
from feedsite.directory.models import Binding, Claim, Delegation, HistoryEntry, Organization, Record


def public_binding(binding: Binding) -> dict[str, Any]:
    data = {
        "binding_id": binding.pk,
        "organization_id": binding.organization_id,
        "state": str(binding.state),
        "binding_version": binding.version,
    }
    if binding.state == Binding.State.ACTIVE:
        data["bundle_sha256"] = binding.bundle_sha256
    return data


def public_grant(grant: Claim | Delegation) -> dict[str, Any]:
    return {
        f"{grant._meta.model_name}_id": grant.pk,
        "organization_id": grant.organization_id,
        "state": str(grant.state),
    }


def for_operators(record: Record) -> dict[str, Any]:
    def fields(*names: str) -> dict[str, Any]:
        return {name: getattr(record, name) for name in ("id", *names)}

    match record:
        case Organization():
            return fields("name") | {"has_key": bool(record.key_hash)}
        case Claim():
            shown = fields("organization_id", "domain", "state", "txt_name", "txt_value")
            return shown | {"verified_by": record.verified_by or None}
        case Binding():
            shown = fields("organization_id", "trust_domain", "state", "bundle_sha256")
            return shown | {"binding_version": record.version, "test": record.is_test}
    return fields("claim_id", "organization_id", "domain", "state")


def show_entry(entry: HistoryEntry) -> dict[str, Any]:
    told = {
        name: getattr(entry, name) or None for name in ("change", "detail", "by", "name", "reason")
    }
    return {"at": format_time(entry.at), **told}
