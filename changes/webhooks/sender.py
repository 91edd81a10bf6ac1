"""One signed POST, with a deadline. No proxy is used and no redirect followed."""

import asyncio
import logging
import os
import socket
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

import h11
import httpcore
import standardwebhooks

from changes.client.transport import retry_after
from changes.errors import Refusal
from changes.webhooks import addresses, causes
from changes.webhooks.causes import Stage
from changes.webhooks.messages import Outcome

logger = logging.getLogger(__name__)

ANSWER_SECONDS, CONNECT_SECONDS = 15, 5
# An answer's body is read only so that its connection can be used again.
BODY_BYTES, BODY_SECONDS = 64 * 1024, 0.25
FAILURES = (
    *(httpcore.NetworkError, httpcore.ProtocolError, httpcore.TimeoutException),
    *(h11.ProtocolError, OSError, UnicodeError),
)
# The stage that each of httpcore's trace events begins.
STAGES = {
    "connection.start_tls.started": Stage.TLS,
    "http11.send_request_headers.started": Stage.ANSWER,
}

# Each webhook is sent by a task of its own, so each has its own value.
_stage: ContextVar[Stage] = ContextVar("stage")


class Guarded(httpcore.AnyIOBackend):
    """Connects to the very address that was checked, so that DNS cannot change it in between."""

    def __init__(self, scheme: str) -> None:
        self.scheme = scheme

    async def connect_tcp(self, host: str, port: int, *args: Any, **options: Any) -> Any:
        _stage.set(Stage.DNS)
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        *others, last = addresses.permitted(self.scheme, host, [str(it[-1][0]) for it in found])
        _stage.set(Stage.CONNECTION)
        for address in others:
            with suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                return await super().connect_tcp(address, port, CONNECT_SECONDS)
        return await super().connect_tcp(last, port)


class Sender:
    def __init__(self) -> None:
        self.pools: dict[str, httpcore.AsyncConnectionPool] = {}

    def pool(self, scheme: str) -> httpcore.AsyncConnectionPool:
        if scheme not in self.pools:
            tls = _tls_context() if scheme == "https" else None
            self.pools[scheme] = httpcore.AsyncConnectionPool(
                tls, max_connections=None, keepalive_expiry=2, network_backend=Guarded(scheme)
            )
        return self.pools[scheme]

    async def close(self) -> None:
        for pool in self.pools.values():
            await pool.aclose()

    async def post(self, url: str, secrets: Sequence[str], id: str, body: bytes) -> Outcome:
        started, outcome = time.monotonic(), None
        _stage.set(Stage.CONNECTION)
        try:
            parts = addresses.parse(url)
            headers = [("Host", parts.netloc), *_signed(secrets, id, body).items()]
            # Pass the URL in parts: given text, httpcore would drop what follows a ; in the path.
            path = (parts.path or "/") + f"?{parts.query}" * bool(parts.query)
            target = httpcore.URL(
                scheme=parts.scheme, host=parts.hostname or "", port=parts.port, target=path
            )
            request = self.pool(parts.scheme).stream(
                "POST", target, headers=headers, content=body, extensions={"trace": _trace}
            )
            async with asyncio.timeout(ANSWER_SECONDS) as deadline, request as response:
                outcome = Outcome(response.status, retry_after=_retry_after(response))
                deadline.reschedule(asyncio.get_running_loop().time() + BODY_SECONDS)
                size = 0
                async for piece in response.aiter_stream():
                    if (size := size + len(piece)) > BODY_BYTES:
                        break
        except TimeoutError:
            outcome = outcome or Outcome(error=causes.of_timeout(_stage.get(), ANSWER_SECONDS))
        except Refusal as refusal:
            outcome = Outcome(error=refusal.message)
        except FAILURES as error:
            outcome = outcome or Outcome(error=causes.of_error(_stage.get(), error))
        return outcome._replace(seconds=time.monotonic() - started)


def _tls_context() -> ssl.SSLContext:
    """Trusts certifi's CAs, and the system's or those in SSL_CERT_FILE."""
    context = httpcore.default_ssl_context()
    if path := os.environ.get("SSL_CERT_FILE"):
        try:
            # Load the file again to report errors: OpenSSL silently ignores an unusable one.
            context.load_verify_locations(path)
        except OSError as error:
            logger.error("Webhooks cannot use SSL_CERT_FILE, %r: %s", path, error)
    return context


async def _trace(event: str, info: dict[str, Any]) -> None:
    if stage := STAGES.get(event):
        _stage.set(stage)


def _signed(secrets: Sequence[str], id: str, body: bytes) -> dict[str, str]:
    now = datetime.now(UTC).replace(microsecond=0)
    signatures = [standardwebhooks.Webhook(it).sign(id, now, body) for it in secrets]
    return {
        "Content-Type": "application/json",
        "User-Agent": "Feedsite",
        "webhook-id": id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": " ".join(signatures),
    }


def _retry_after(response: httpcore.Response) -> float:
    headers = {name.lower(): value for name, value in response.headers}
    return retry_after(headers.get(b"retry-after", b"").decode("latin-1")) or 0
