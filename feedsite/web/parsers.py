import codecs
from collections.abc import Mapping
from typing import IO, Any

from rest_framework.exceptions import UnsupportedMediaType
from rest_framework.parsers import BaseParser

from changes.errors import Refusal
from notes.utils.strict_json import parse_json

CHARSETS = {
    "utf-8": "utf-8-sig",
    "utf8": "utf-8-sig",
    "utf-16": "utf-16",
    "us-ascii": "ascii",
    "iso-8859-1": "latin-1",
    "windows-1252": "cp1252",
}

Context = Mapping[str, Any] | None


class JSONParser(BaseParser):
    media_type = "application/json"

    def parse(self, stream: IO[Any], media_type: Any = None, parser_context: Context = None) -> Any:
        try:
            return parse_json(stream.read())
        except ValueError as error:
            raise Refusal(f"The body is not valid JSON: {error}", code="invalid_json") from None


class PlainTextParser(BaseParser):
    """The whole request is the field that the view names in `text_field`."""

    media_type = "text/plain"

    def parse(self, stream: IO[Any], media_type: Any = None, parser_context: Context = None) -> Any:
        assert parser_context
        if not (field := getattr(parser_context["view"], "text_field", None)):
            raise UnsupportedMediaType(media_type)
        charset = parser_context["request"].content_params.get("charset", "utf-8").lower()
        if charset not in CHARSETS:
            message = f"The charset {charset[:40]!r} is not supported. Send UTF-8."
            raise Refusal(message, code="unsupported_media_type", status=415)
        body = stream.read()
        if charset == "utf-16" and not body.startswith((codecs.BOM_LE, codecs.BOM_BE)):
            message = "UTF-16 needs a byte-order mark, without which its order is a guess."
            raise Refusal(message, code="bad_request")
        try:
            return {field: body.decode(CHARSETS[charset])}
        except UnicodeError as error:
            message = f"The body is not {charset}; name its charset in Content-Type. {error}"
            raise Refusal(message, code="bad_request") from None


class MarkdownParser(PlainTextParser):
    media_type = "text/markdown"
