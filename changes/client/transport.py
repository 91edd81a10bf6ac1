import os
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

import httpx

from changes.client.errors import ClientError

TIMEOUT_SECONDS = 15


def session(headers: Mapping[str, str] | None = None) -> httpx.Client:
    for name, value in (headers or {}).items():
        # The value stays out of the message, since it may be a secret.
        if not (re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII)):
            raise ClientError("A header's name has a character that HTTP does not allow.")
        if name.lower() in ("content-length", "transfer-encoding"):
            raise ClientError(f"The header {name} describes a body, and these requests have none.")
        if not re.fullmatch(r"([!-~]([\t -~]*[!-~])?)?", value):
            raise ClientError(f"The header {name} must be printable ASCII, on one line.")
    roots = map(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR"))
    try:
        return httpx.Client(headers=headers, timeout=TIMEOUT_SECONDS, verify=_tls(*roots))
    except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
        cause = (
            "SOCKS is not supported." if isinstance(error, ImportError) else type(error).__name__
        )
        raise ClientError(
            "A proxy or certificate setting in the environment (ALL_PROXY, HTTP_PROXY, "
            f"HTTPS_PROXY, SSL_CERT_FILE) cannot be used: {cause}"
        ) from None


@cache
def _tls(*roots: str | None) -> ssl.SSLContext:
    """Cached, since loading root certificates is slow. `roots` is only the cache's key."""
    return httpx.create_ssl_context()


def without_login(url: object) -> str:
    """For messages. The text may be no URL at all, so all that could be a password goes."""
    return re.sub(r"^(\s*[\w+.-]+://)?.*@", r"\1", str(url), flags=re.DOTALL)


def parse_url(text: str) -> httpx.URL:
    # The user's name would be taken for the host.
    if re.search(r"//[^/@]*:(\d*#|[/?]).*@", text):
        raise ClientError(f"In {without_login(text)!r}, percent-encode the password's #, / and ?.")
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(text.strip())
        if url.scheme in ("http", "https") and url.host:
            return url
    raise ClientError(f"{without_login(text)!r} is not an http(s) URL.")


def base_url(text: str) -> str:
    parse_url(text)
    return text.strip().rstrip("/")


def error_text(response: httpx.Response) -> str:
    said = response.headers.get("Location", response.reason_phrase)
    with suppress(ValueError, KeyError, TypeError):
        body = response.json()
        said = body.get("message") or body["detail"] if isinstance(body, dict) else said
    # Quoted, so that another node's words cannot drive this terminal.
    url = response.url.copy_with(query=None, userinfo=b"")
    return f"{url} answered {response.status_code}: {said!r}"
