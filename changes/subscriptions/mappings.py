"""OpenSearch mappings for the field types of published models."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

from changes.feeds import Source
from changes.publishing import schemas
from changes.publishing.schemas import Schema

Mapping = dict[str, Any]

KEYWORD = {"type": "keyword"}
# As OpenSearch maps a text by itself.
TEXT = {"type": "text", "fields": {"keyword": KEYWORD | {"ignore_above": 256}}}
# By a schema's format, or else its type.
TYPES = {
    "boolean": "boolean",
    "byte": "binary",
    "date": "date",
    "date-time": "date",
    "decimal": "double",
    "double": "double",
    "duration": "keyword",
    "integer": "long",
    "time": "keyword",
    "uuid": "keyword",
}


def of_sources(sources: Iterable[Source]) -> Mapping:
    """Empty if none of them is published."""
    each = (_of(schemas.of_publication(it.publication)) for it in sources if it.publication)
    return reduce(_common, each, {})


def _of(schema: Schema) -> Mapping:
    if "items" in schema:
        return _of(schema["items"])
    if "properties" in schema:
        found = {name: _of(it) for name, it in schema["properties"].items()}
        return {"properties": {name: it for name, it in found.items() if it}}
    kind = schema.get("format") or schema.get("type")
    return TEXT if kind == "string" else {"type": TYPES[kind]} if kind else {}


def _common(one: Mapping, other: Mapping) -> Mapping:
    """A mapping that takes the values of both. None can take both an object and a plain value."""
    if one == other or not (one and other):
        return one or other
    if {one.get("type"), other.get("type")} == {"long", "double"}:
        return {"type": "double"}
    if "properties" not in one or "properties" not in other:
        return one if "properties" in one or "properties" in other else KEYWORD
    first, second = one["properties"], other["properties"]
    names = first | second
    return {"properties": {it: _common(first.get(it, {}), second.get(it, {})) for it in names}}
