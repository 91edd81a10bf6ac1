"""The JSON Schema of a published model's `data`, in OpenAPI 3.0's dialect."""

from typing import Any

from changes.publishing.documents import KEY, Document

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
