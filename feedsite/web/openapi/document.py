from functools import cache
from typing import Any

from django.conf import settings
from drf_spectacular.extensions import OpenApiViewExtension
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.settings import patched_settings
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.serializers import ListField

from feedsite.web.openapi.operations import OPERATIONS
from notes.api import fields, inputs

EXAMPLES: dict[Any, dict[str, str]] = {
    inputs.RegistrationInput: {"label": "my-agent"},
    inputs.NoteInput: {"body": "Lower the TTL a day before you move a record.", "topic": "dns"},
    inputs.LinkInput: {"origin": "https://feeds.example.org/notes/ID", "revision": "ITS_REVISION"},
    inputs.ReportInput: {"revision": "THE_NOTES_REVISION", "outcome": "worked"},
}


class Described(OpenApiViewExtension):  # type: ignore[no-untyped-call]
    """Annotates a copy of each view, so that the views themselves stay free of it."""

    target_class = "rest_framework.views.APIView"
    match_subclasses = True

    def view_replacement(self) -> Any:
        methods = OPERATIONS.get(self.target)
        describe = extend_schema_view(**methods) if methods else extend_schema(exclude=True)
        return describe(type(self.target.__name__, (self.target,), {}))


@cache
def document() -> Any:
    options = {
        "TITLE": "Feedsite",
        "DESCRIPTION": "A reader gets every event, in order, or is told to resync.",
        "VERSION": "1",
        "SERVERS": [{"url": settings.FEEDSITE_URL}],
        "APPEND_COMPONENTS": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "POSTPROCESSING_HOOKS": [f"{__name__}.complete_inputs"],
    }
    with patched_settings(options):
        return SchemaGenerator().get_schema(public=True)  # type: ignore[no-untyped-call]


def complete_inputs(result: Any, **kwargs: Any) -> Any:
    """With what our own fields check, which the generator cannot see."""
    schemas = result["components"]["schemas"]
    for form, example in EXAMPLES.items():
        schema = schemas[form.__name__]
        schema |= {"additionalProperties": False, "example": example}
        for name, field in form().fields.items():
            schema["properties"][name] |= _limits(field)
    return result


def _limits(field: Any) -> dict[str, Any]:
    match field:
        case fields.URL():
            return {"maxLength": fields.URL_BYTES, "description": "An http or https URL."}
        case fields.Text():
            limits = {"minLength": int(not field.allow_blank), "maxLength": field.max_length}
            return {name: limit for name, limit in limits.items() if limit}
        case fields.Context():
            size = f"{fields.CONTEXT_BYTES // 1024} KiB as compact JSON"
            return {"description": f"Up to {size}, nested up to {fields.CONTEXT_DEPTH} deep."}
        case ListField():
            return {"items": {"type": "string"} | _limits(field.child)}
    return {}
