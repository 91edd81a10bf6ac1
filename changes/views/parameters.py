"""Strict query parameters: a mistyped filter must not widen what a reader gets."""

from collections.abc import Collection, Mapping
from urllib.parse import parse_qsl

from rest_framework.request import Request

from changes.errors import Refusal
from changes.log.reading import MAX_LIMIT

DEFAULT_LIMIT = 100
NOT_UTF8 = "The query string is not UTF-8."


def invalid(message: str) -> Refusal:
    return Refusal(message, code="invalid_parameter")


def parse(request: Request, allowed: Collection[str]) -> dict[str, str]:
    return parse_text(text_of(request), allowed)


def text_of(request: Request) -> str:
    query: str = request.META.get("QUERY_STRING", "")
    try:
        # WSGI gives the query's bytes as Latin-1.
        return query.encode("latin-1").decode() if "wsgi.input" in request.META else query
    except UnicodeError:
        raise invalid(NOT_UTF8) from None


def parse_text(
    query: str,
    allowed: Collection[str],
    cursor_param: str = "",
    lists: Mapping[str, list[str]] | None = None,
) -> dict[str, str]:
    """The parameters in `lists` may be repeated, and their values are added to those lists."""
    try:
        pairs = parse_qsl(query, keep_blank_values=True, errors="strict")
    except UnicodeError:
        raise invalid(NOT_UTF8) from None
    params: dict[str, str] = {}
    for name, value in pairs:
        if name not in allowed:
            advice = f"Use: {', '.join(allowed)}." if allowed else "Fields go in a JSON body."
            raise invalid(f"Unknown parameter {name[:80]!r}. {advice}")
        code = "invalid_cursor" if name == cursor_param else "invalid_parameter"
        if lists and name in lists:
            lists[name].append(value)
        elif name in params:
            raise Refusal(f"The parameter {name} is given more than once.", code=code)
        if not value or value.isspace():
            raise Refusal(f"The parameter {name} is empty.", code=code)
        if "\0" in value:
            raise Refusal(f"The parameter {name} contains a NUL character.", code=code)
        params[name] = value
    return params


def whole_number(params: Mapping[str, str], name: str, *, most: int, default: int) -> int:
    if (text := params.get(name)) is None:
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 20 and 1 <= int(text) <= most):
        raise invalid(f"The parameter {name} must be a whole number from 1 to {most}.")
    return int(text)


def limit(params: Mapping[str, str]) -> int:
    return whole_number(params, "limit", most=MAX_LIMIT, default=DEFAULT_LIMIT)
