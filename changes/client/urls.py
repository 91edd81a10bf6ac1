"""URLs, and how to show one without its password."""

import re
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from typing import Self
from urllib.parse import parse_qsl, quote, unquote, urlencode, urljoin, urlsplit, urlunsplit

from changes.client.errors import ClientError

DEFAULT_PORTS = {"http": 80, "https": 443}
SAFE_IN_PATH = "!$%&'()*+,/:;=@[\\]^|~"


class URL:
    """An http(s) URL. Its text has no login, so it can be shown and stored."""

    def __init__(self, text: str, params: Mapping[str, str] | None = None) -> None:
        parts = urlsplit(text)
        if parts.scheme not in DEFAULT_PORTS or not parts.hostname:
            raise ValueError("Not an http(s) URL")
        # Python's IDNA 2003 codec would turn these letters into others, and so name another host.
        if re.search("[ßς\u200c\u200d]", parts.hostname):
            raise ClientError(f"Give the host {parts.hostname!r} in its xn-- form.")
        host = parts.hostname.encode("idna").decode()
        if not re.fullmatch(r"[\w.:%~-]+", host):
            raise ValueError("Not a host")
        # Keep an IPv6 address in the letter case that it was given in, as stored names do.
        address = parts.netloc.rpartition("[")[2].partition("]")[0]
        self.scheme, self.host = parts.scheme, f"[{address}]" if ":" in host else host
        if parts.port not in (None, DEFAULT_PORTS[parts.scheme]):
            self.host += f":{parts.port}"
        has_dots = {".", ".."}.intersection(parts.path.split("/"))
        self.path = quote(urljoin("/", parts.path) if has_dots else parts.path, SAFE_IN_PATH)
        self.pairs = [*parse_qsl(parts.query, keep_blank_values=True), *(params or {}).items()]
        self.login: tuple[str, str] | None = None
        if parts.username or parts.password:
            self.login = unquote(parts.username or ""), unquote(parts.password or "")

    def __str__(self) -> str:
        return urlunsplit((self.scheme, self.host, self.path, urlencode(self.pairs), ""))

    def param(self, name: str) -> str | None:
        return next((value for key, value in self.pairs if key == name), None)

    def with_params(self, **params: str | None) -> Self:
        """A copy with these parameters set. None removes a parameter."""
        kept = [pair for pair in self.pairs if pair[0] not in params]
        return self.with_pairs(kept + [(key, it) for key, it in params.items() if it is not None])

    def with_pairs(self, pairs: list[tuple[str, str]]) -> Self:
        other = copy(self)
        other.pairs = pairs
        return other


def without_login(url: object) -> str:
    """Remove all that could be a password, for messages. The text need not be a valid URL."""
    text = re.sub(r"^(\s*[\w+.-]+://)?.*@", r"\1", str(url), flags=re.DOTALL)
    return re.sub(r"(?is)(password\s*=).*", r"\1...", text)


def parse_url(text: str) -> URL:
    # With an unescaped #, / or ? in the password, the user's name would be taken for the host.
    if re.search(r"//[^/@]*:(\d*#|[/?]).*@", text):
        raise ClientError(f"In {without_login(text)!r}, percent-encode the password's #, / and ?.")
    with suppress(ValueError):
        return URL(text.strip())
    raise ClientError(f"{without_login(text)!r} is not an http(s) URL.")


def base_url(text: str) -> str:
    parse_url(text)
    return text.strip().rstrip("/")


def identity(feed: URL) -> str:
    """The feed and its scope, without the starting point, page size or credentials."""
    passing = ("since", "cursor", "limit", "wait")
    scope = (pair for pair in feed.pairs if pair[0] not in passing and pair != ("stream", "sse"))
    return str(feed.with_pairs(sorted(scope)))
