"""GET requests, on urllib3. httpx would add seven distributions to the engine."""

import os
import re
import ssl
import time
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any, Self
from urllib.request import getproxies, proxy_bypass_environment  # type: ignore[attr-defined]

import urllib3

from changes.client import exact_json
from changes.client.errors import ClientError
from changes.client.urls import URL

__all__ = ["URL", "HTTPError", "Response", "Session", "basic_authorization", "error_text"]

TIMEOUT_SECONDS = 15
HEADERS = {"Accept": "*/*", "Accept-Encoding": "gzip", "User-Agent": "feedsite"}


class HTTPError(Exception):
    """The request got no complete answer."""


@dataclass(frozen=True)
class Response:
    url: URL
    status_code: int
    reason: str
    headers: Mapping[str, str]
    content: bytes

    def json(self) -> Any:
        try:
            return exact_json.loads(self.content)
        except RecursionError:
            raise ValueError("The JSON is nested too deeply") from None


class Session:
    """Sends GET requests. It follows no redirect, so its headers go to no other host."""

    def __init__(self, headers: Mapping[str, str] | None = None) -> None:
        self.headers = urllib3.HTTPHeaderDict(HEADERS)
        for name, value in (headers or {}).items():
            _check_header(name, value)
            self.headers[name] = value
        try:
            tls = _tls(*map(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR")))
            self.direct = urllib3.PoolManager(ssl_context=tls)
            self.proxies = {
                scheme: _proxy(url, tls)
                for scheme, url in getproxies().items()
                if scheme in ("http", "https", "all")
            }
        except (OSError, ValueError, NotImplementedError) as error:
            cause = str(error) if isinstance(error, NotImplementedError) else type(error).__name__
            raise ClientError(
                "A proxy or certificate setting in the environment (ALL_PROXY, HTTP_PROXY, "
                f"HTTPS_PROXY, SSL_CERT_FILE) cannot be used: {cause}"
            ) from None

    def get(self, url: URL, timeout: float = TIMEOUT_SECONDS) -> Response:
        proxy = self.proxies.get(url.scheme) or self.proxies.get("all")
        pool = proxy if proxy and not _is_exempt(url) else self.direct
        headers = self.headers.copy()
        if url.login:
            headers["Authorization"] = basic_authorization(url.login)
        try:
            got = pool.request(
                "GET", str(url), headers=headers, timeout=timeout, retries=False, redirect=False
            )
        except urllib3.exceptions.HTTPError as error:
            raise HTTPError(str(error.__cause__ or error) or type(error).__name__) from None
        return Response(url, got.status, got.reason or "", got.headers, got.data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for pool in (self.direct, *self.proxies.values()):
            pool.clear()


def _check_header(name: str, value: str) -> None:
    """Refuse an invalid header. The message omits the value, which may be a secret."""
    if not (re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII)):
        raise ClientError("A header's name has a character that HTTP does not allow.")
    if name.lower() in ("content-length", "transfer-encoding"):
        raise ClientError(f"The header {name} describes a body, and these requests have none.")
    if not re.fullmatch(r"([!-~]([\t -~]*[!-~])?)?", value):
        raise ClientError(f"The header {name} must be printable ASCII, on one line.")


def basic_authorization(login: tuple[str, str]) -> str:
    return f"Basic {b64encode(':'.join(login).encode()).decode()}"


def _is_exempt(url: URL) -> bool:
    """Whether NO_PROXY covers `url`. Its entries may also be URLs, bare IPv6 addresses or *."""
    entries = [it.strip().rpartition("://")[2] for it in getproxies().get("no", "").split(",")]
    hosts = [f"[{it}]" if it.count(":") > 1 and "[" not in it else it for it in entries]
    return "*" in hosts or bool(proxy_bypass_environment(url.host, {"no": ",".join(hosts)}))


def retry_after(header: str) -> float | None:
    """The seconds that a Retry-After header asks for."""
    try:
        if header.isdigit():
            return float(header)
        return parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None


def _proxy(text: str, tls: ssl.SSLContext) -> urllib3.ProxyManager:
    if text.lower().startswith("socks"):
        raise NotImplementedError("SOCKS is not supported.")
    url = URL(text if "://" in text else f"http://{text}")
    headers = {"Proxy-Authorization": basic_authorization(url.login)} if url.login else {}
    return urllib3.ProxyManager(str(url), proxy_headers=headers, ssl_context=tls)


@cache
def _tls(file: str | None, folder: str | None) -> ssl.SSLContext:
    """A TLS context. Cached, since loading root certificates is slow."""
    context = ssl.create_default_context(cafile=file or None, capath=folder or None)
    if not (file or folder):
        # Add certifi's root certificates, since some builds of Python do not find the system's.
        with suppress(ImportError):
            import certifi

            context.load_verify_locations(certifi.where())
    return context


def error_text(response: Response) -> str:
    said = response.headers.get("Location", response.reason)
    with suppress(ValueError, KeyError, TypeError):
        body = response.json()
        said = body.get("message") or body["detail"] if isinstance(body, dict) else said
    # Quote the text, so that another node cannot send control codes to this terminal.
    return f"{response.url.with_pairs([])} answered {response.status_code}: {said!r}"
