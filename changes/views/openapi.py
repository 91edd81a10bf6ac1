"""Documents a feed's view, in a project that uses drf-spectacular."""

import re
from contextlib import suppress
from typing import Any

from drf_spectacular.openapi import AutoSchema
from drf_spectacular.plumbing import ResolvedComponent, append_meta
from drf_spectacular.utils import OpenApiParameter, OpenApiResponse

from changes.capture.outbox import OPERATIONS
from changes.feeds import MOST_SCOPES, Source
from changes.log.reading import MAX_LIMIT
from changes.publishing import schemas, serializers
from changes.publishing.schemas import STRING, Schema
from changes.views.parameters import DEFAULT_LIMIT
from changes.views.watcher import MAX_WAIT

Component: Any = ResolvedComponent
OBJECT = {"type": "object", "additionalProperties": True}
BOOLEAN = {"type": "boolean"}
EVENT = {
    "id": STRING,
    "event_type": STRING,
    "at": STRING | {"format": "date-time"},
    "subject": OBJECT,
    "data": OBJECT,
}
CHANGE = STRING | {"enum": list(OPERATIONS)}
CHANGED = {"type": "array", "items": STRING, "description": "The keys of data that differ."}
ERROR = {"code": STRING, "message": STRING}


class FeedSchema(AutoSchema):
    def get_override_parameters(self) -> list[Any]:
        view: Any = self.view
        starts = [it for it in (view.now, view.feed.snapshot and "snapshot") if it]
        cursor = ", or ".join(["The last page's next_cursor", *starts])
        many = {"type": "array", "items": STRING, "maxItems": MOST_SCOPES}
        given: list[Any] = [
            (view.cursor_param, STRING, f"{cursor}. Without one, the oldest event comes first."),
            ("limit", _up_to(MAX_LIMIT) | {"default": DEFAULT_LIMIT}, "The most events in a page."),
            ("wait", _up_to(MAX_WAIT), "How many seconds to wait for an event."),
            *((name, STRING | {"enum": [it]}, "") for name, it in view.switches.items()),
            *(
                (name, many if view.takes_several_scopes else STRING, "Only this scope's events.")
                for name in view.feed.scopes
            ),
        ]
        return [OpenApiParameter(name, type, description=text) for name, type, text in given]

    def get_response_serializers(self) -> Any:
        view: Any = self.view
        page = resync = OBJECT
        if view.has_standard_format():
            events = {"type": "array", "items": self._event()}
            members = {"events": events, "next_cursor": STRING, "has_more": BOOLEAN}
            page = self._named(f"{view.feed.name} page", _object(members))
            members = ERROR | {"resync": STRING, "next_cursor": STRING}
            resync = self._named("feed resync", _object(members))
        error = self._named("feed error", _object(ERROR))
        return {
            200: OpenApiResponse(page, "A page of events."),
            400: OpenApiResponse(error, "A parameter or the cursor is wrong."),
            410: OpenApiResponse(resync, "The cursor has expired. Do as resync says."),
        }

    def _event(self) -> Schema:
        """The last choice is for tracked models, and for erased or older events."""
        view: Any = self.view
        marks = {"record": _record(STRING), "change": CHANGE, "changed": CHANGED, "erased": BOOLEAN}
        other = self._named("feed event", _object(EVENT, marks))
        published = [self._published(it) for it in view.feed.sources if it.publication]
        return {"anyOf": [*published, other]} if published else other

    def _published(self, source: Source) -> Schema:
        assert source.publication
        name = f"{source.feed.name} {source.model.__name__} {source.name.partition('#')[2]}"
        if serializer := source.publication.serializer:
            data = self.resolve_serializer(serializers.instance_of(serializer), "response").ref
        else:
            data = self._named(
                f"{name} data", schemas.of_document(source.publication.data.document)
            )
        own = {"data": data, "record": _record(STRING | {"enum": [source.name]}), "change": CHANGE}
        return self._named(f"{name} event", _object(EVENT | own, {"changed": CHANGED}))

    def _is_taken(self, component: Any) -> bool:
        with suppress(KeyError):
            return bool(self.registry[component].schema != component.schema)
        return False

    def _named(self, words: str, schema: Schema) -> Schema:
        name = "".join(it[:1].upper() + it[1:] for it in re.split(r"[ _-]", words))
        schema = _in_dialect(schema)
        # Two feeds or models may have names that differ only in a hyphen or an app.
        while self._is_taken(component := Component(name, Component.SCHEMA, schema, words)):
            name += "2"
        self.registry.register_on_missing(component)
        return dict(component.ref)


def _object(required: Schema, optional: Schema | None = None) -> Schema:
    return {"type": "object", "properties": required | (optional or {}), "required": [*required]}


def _record(type: Schema) -> Schema:
    return _object({"type": type, "id": STRING})


def _up_to(most: int) -> Schema:
    return {"type": "integer", "minimum": 1, "maximum": most}


def _in_dialect(schema: Schema) -> Schema:
    """A copy for the project's version of OpenAPI, since 3.1 has no `nullable`."""
    found = dict(schema)
    if "properties" in found:
        found["properties"] = {name: _in_dialect(it) for name, it in found["properties"].items()}
    if "items" in found:
        found["items"] = _in_dialect(found["items"])
    return append_meta(found, {"nullable": True}) if found.pop("nullable", False) else found
