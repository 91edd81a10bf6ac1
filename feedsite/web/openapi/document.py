from functools import cache
from typing import Any

from django.conf import settings
from drf_spectacular.extensions import OpenApiViewExtension
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.settings import patched_settings
from drf_spectacular.utils import extend_schema, extend_schema_view

from feedsite.web.openapi.operations import OPERATIONS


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
        "POSTPROCESSING_HOOKS": [f"{__name__}.close_inputs"],
    }
    with patched_settings(options):
        return SchemaGenerator().get_schema(public=True)  # type: ignore[no-untyped-call]


def close_inputs(result: Any, **kwargs: Any) -> Any:
    """An unknown field is refused."""
    for name, schema in result["components"]["schemas"].items():
        if name.endswith("Input"):
            schema["additionalProperties"] = False
    return result
