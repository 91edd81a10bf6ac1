"""What every directory action needs: the lock, a record by id, and its state."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

from django.db import transaction

from changes.errors import Refusal
from changes.recovery import takebacks
from feedsite.directory.actions import history
from feedsite.directory.models import Binding, Claim, Delegation, Lock, Organization, Record
from feedsite.directory.spiffe.names import normalize

R = TypeVar("R", bound=Record)

BY_PREFIX: dict[str, type[Record]] = {
    "org": Organization,
    "clm": Claim,
    "dlg": Delegation,
    "bnd": Binding,
}


@contextmanager
def locked() -> Iterator[None]:
    """Unlocked, one organization could activate a name while another verified its parent."""
    with transaction.atomic():
        lock()
        yield


def lock() -> None:
    Lock.objects.select_for_update().get_or_create(pk=1)


def find(model: type[R], id: str) -> R:
    found = model._default_manager.filter(pk=id).first() if re.fullmatch(r"\w+", id) else None
    if found is None:
        raise Refusal(f"There is no {model._meta.verbose_name} {id[:80]!r}.")
    return found


def find_any(id: str) -> Record:
    if (model := BY_PREFIX.get(id.partition("_")[0])) is None:
        raise Refusal(
            f"{id[:80]!r} is not a directory id. Those start with {', '.join(BY_PREFIX)}."
        )
    return find(model, id)


def find_all(ids: Collection[str]) -> dict[str, Record]:
    """Those that exist, by id."""
    found: dict[str, Record] = {}
    for prefix, model in BY_PREFIX.items():
        found |= model._default_manager.in_bulk([id for id in ids if id.startswith(prefix)])
    return found


def named(text: str) -> list[Record]:
    name = normalize(text)
    grants = [
        record for model in (Claim, Delegation) for record in model.objects.filter(domain=name)
    ]
    return [*grants, *Binding.objects.filter(trust_domain=name)]


def require(record: Claim | Delegation | Binding, verb: str, *states: str) -> None:
    if record.state not in states:
        message = f"Cannot {verb} {record.pk}: it is {record.state}."
        raise Refusal(message, code="wrong_state", status=409)


def move(record: Claim | Delegation | Binding, state: str, detail: str = "") -> None:
    """Save it in that state, and note it in its history and for restores."""
    was, record.state = record.state, state
    record.save()
    history.write(record, "activated" if state == "active" else str(state), detail)
    if state in ("revoked", "lapsed", "suspended"):
        takebacks.note(take_back(type(record), state), [record.pk])
    elif was in ("lapsed", "suspended"):
        takebacks.reverse(take_back(type(record), was), record.pk)


def take_back(model: type[Record], state: str) -> str:
    """The name of its kind."""
    return f"{model._meta.model_name} {state}"
