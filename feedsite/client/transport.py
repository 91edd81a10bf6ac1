from collections.abc import Mapping
from contextlib import suppress

import httpx

from feedsite.client.errors import ClientError

TIMEOUT_SECONDS = 15


def session(headers: Mapping[str, str] | None = None) -> httpx.Client:
    return httpx.Client(headers=headers, timeout=TIMEOUT_SECONDS)


def parse_url(text: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(text.strip())
        if url.scheme in ("http", "https") and url.host:
            return url
    raise ClientError(f"{text!r} is not an http(s) URL.")


def base_url(text: str) -> str:
    parse_url(text)
    return text.strip().rstrip("/")


def error_text(response: httpx.Response) -> str:
    said = response.headers.get("Location", response.reason_phrase)
    with suppress(ValueError, KeyError, TypeError):
        body = response.json()
        said = body.get("message") or body["detail"] if isinstance(body, dict) else said
    # Quoted, so that another node's words cannot drive this terminal.
    return f"{response.url.copy_with(query=None)} answered {response.status_code}: {said!r}"
