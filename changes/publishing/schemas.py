"""The JSON Schema of a published model's `data`, in OpenAPI 3.0's dialect."""

from typing import Any

from rest_framework import serializers as drf

from changes.publishing.documents import KEY, Document
from changes.publishing.publication import Publication
from changes.publishing.serializers import is_repeated, readable

Schema = dict[str, Any]

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
# By a model field's internal type. One that is not here may give anything.
TYPES: dict[str, Schema] = {
    **{
        f"{size}{kind}Field": INTEGER
        for size in ("", "Big", "Small")
        for kind in ("Auto", "Integer")
    },
    **{f"Positive{size}IntegerField": INTEGER for size in ("", "Big", "Small")},
    **{
        f"{it}Field": STRING
        for it in ("Char", "File", "FilePath", "GenericIPAddress", "Slug", "Text")
    },
    "BinaryField": STRING | {"format": "byte"},
    "BooleanField": {"type": "boolean"},
    "DateField": STRING | {"format": "date"},
    "DateTimeField": STRING | {"format": "date-time"},
    "DecimalField": STRING | {"format": "decimal"},
    "DurationField": STRING | {"format": "duration"},
    "FloatField": {"type": "number", "format": "double"},
    "TimeField": STRING | {"format": "time"},
    "UUIDField": STRING | {"format": "uuid"},
}


def of_publication(it: Publication) -> Schema:
    if not it.serializer:
        return of_document(it.data.document)
    return {"type": "object", "properties": _of_serializer_fields(it.fields())}


def _of_serializer_fields(fields: dict[str, Any]) -> dict[str, Schema]:
    return {name: of_serializer_field(it) for name, it in fields.items()}


def of_serializer_field(field: Any) -> Schema:
    if isinstance(field, drf.ListSerializer | drf.ListField):
        return {"type": "array", "items": of_serializer_field(field.child)}
    if isinstance(field, drf.Serializer):
        if is_repeated(field):
            return {}
        return {"type": "object", "properties": _of_serializer_fields(readable(field))}
    if isinstance(field, drf.RelatedField | drf.ManyRelatedField):
        return {"description": "A relation's key or keys."}
    # DRF's classes have the names of Django's. Other code or another format may give anything.
    maker = type(field).to_representation
    has_own_format = getattr(field, "format", "iso-8601") != "iso-8601" or getattr(
        field, "localize", 0
    )
    if has_own_format or maker.__module__ != "rest_framework.fields":
        return {}
    return TYPES.get(maker.__qualname__.partition(".")[0], {})


def of_document(document: Document) -> Schema:
    if document.is_key:
        one = of_field(document.members[KEY])
    else:
        properties = {
            name: of_document(it) if isinstance(it, Document) else of_field(it)
            for name, it in document.members.items()
        }
        one = {"type": "object", "properties": properties, "required": list(properties)}
    if document.is_many:
        return {"type": "array", "items": one}
    return one | {"nullable": True} if document.step else one


def of_field(field: Any) -> Schema:
    """For a model's field."""
    inner = getattr(field, "target_field" if field.is_relation else "output_field", None)
    if inner:
        found = of_field(inner)
    elif field.get_internal_type() == "ArrayField":
        found = {"type": "array", "items": of_field(field.base_field)}
    else:
        is_converted = hasattr(field, "from_db_value")
        found = {} if is_converted else TYPES.get(field.get_internal_type(), {})
    return found | {"nullable": True} if found and field.null else found
