"""Which events call a handler."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.db.models import Model
from rest_framework.fields import DateTimeField, DecimalField

from changes.capture.outbox import OPERATIONS
from changes.client import exact_json
from changes.errors import Refusal, choose_from
from changes.feeds import Feed, Source, concrete
from changes.publishing import schemas
from changes.publishing.documents import Document
from changes.utils.attempts import attempt
from changes.utils.json import to_exact_json
from changes.utils.times import in_default_zone

Test = Callable[[object], bool]


@dataclass(frozen=True)
class Matching:
    label: str
    changes: tuple[str, ...]
    changed: frozenset[str]
    # By key of `data`.
    becomes: Mapping[str, Test]

    def matches(self, event: Mapping[str, Any]) -> bool:
        """For an event of the model, with one of the `changes`."""
        if event.get("erased"):
            return bool(event["change"] == "deleted")
        changed = event.get("changed", ())
        if self.changed and self.changed.isdisjoint(changed):
            return False
        if not self.becomes:
            return True
        is_new = event["change"] == "created" or not self.becomes.keys().isdisjoint(changed)
        return is_new and all(test(event["data"].get(key)) for key, test in self.becomes.items())


def sources_of(feed: Feed, model: object) -> list[Source]:
    is_model = isinstance(model, type) and issubclass(model, Model)
    found = [it for it in feed.sources if is_model and concrete(it.model) is concrete(model)]  # type: ignore[arg-type]
    if not found:
        names = choose_from(dict.fromkeys(it.model.__name__ for it in feed.sources))
        name = getattr(model, "__name__", model)
        raise Refusal(f"The feed {feed.name} has no model {name}. Publish it first. {names}")
    return found


def parse(feed: Feed, model: object, change: object, changed: Any, becomes: Any) -> Matching:
    sources = sources_of(feed, model)
    if change is not None and change not in tuple(OPERATIONS):
        raise Refusal(f"There is no change {change!r}. {choose_from(OPERATIONS)}")
    if not (isinstance(changed, list | tuple | set | None) and isinstance(becomes, Mapping | None)):
        raise Refusal('changed takes a list, and becomes a dict, as in {"status": "paid"}.')
    possible = ["updated"] if changed else ["created", "updated"] if becomes else list(OPERATIONS)
    if change and change not in possible:
        raise Refusal(f"With changed or becomes, no event is {change}.")
    fields = {key: it for source in sources for key, it in _fields_of(source).items()}
    for key in [*(changed or ()), *(becomes or ())]:
        if not fields:
            raise Refusal("changed and becomes need a model that is published, and not tracked.")
        if key not in fields:
            raise Refusal(f"Its data has no key {key!r}. {choose_from(fields)}")
    tests = {key: _test(key, fields[key], value) for key, value in (becomes or {}).items()}
    changes = (str(change),) if change else tuple(possible)
    return Matching(sources[0].label, changes, frozenset(changed or ()), tests)


def _fields_of(source: Source) -> Mapping[str, Any]:
    return source.publication.fields() if source.publication else {}


def _schema_of(field: Any) -> dict[str, Any]:
    if isinstance(field, Document):
        return schemas.of_document(field)
    is_models = hasattr(field, "to_python")
    return schemas.of_field(field) if is_models else schemas.of_serializer_field(field)


def _test(key: str, field: Any, value: Any) -> Test:
    """It compares by value, so that Decimal(9) finds "9.00"."""
    value = value.pk if isinstance(value, Model) else value
    if callable(value):
        raise Refusal(f"becomes takes a value for {key}, and not a function.")
    kind = _schema_of(field).get("type")
    is_nested = kind in ("object", "array")
    if value is not None and kind and is_nested != isinstance(value, Mapping | list | tuple | Set):
        raise Refusal(f"{key} cannot become {value!r}, since its value is one {kind}.")
    if value is not None and hasattr(field, "to_python"):
        if (wanted := attempt(partial(field.to_python, value), None)) is None:
            raise Refusal(f"{key} cannot become {value!r}.")
        wanted = in_default_zone(wanted)
        return lambda given: bool(attempt(partial(field.to_python, given), None) == wanted)
    forms = [value]
    if value is not None and isinstance(field, DateTimeField | DecimalField):
        forms.append(field.to_representation(value))
    spellings = exact_json.loads(to_exact_json(forms))
    return lambda given: given in spellings
