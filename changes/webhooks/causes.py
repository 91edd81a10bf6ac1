"""Why a request got no answer, in words for an operator."""

import os
import socket
import ssl
from collections.abc import Iterator
from enum import StrEnum

# OpenSSL's codes for a self-signed certificate, and for a chain that ends at no trusted CA.
UNKNOWN_ISSUER = (2, 18, 19, 20, 21)


class Stage(StrEnum):
    """What a request is waiting for."""

    DNS = "answer from DNS"
    CONNECTION = "connection"
    TLS = "TLS handshake"
    ANSWER = "answer"


def of_timeout(stage: Stage, seconds: float) -> str:
    return f"No {stage} in {seconds} s."


def of_error(stage: Stage, error: BaseException) -> str:
    for cause in _chain(error):
        match cause:
            case socket.gaierror():
                return f"The DNS lookup failed: {cause.strerror}."
            case ssl.SSLCertVerificationError():
                advice = " SSL_CERT_FILE can name its CA." * (cause.verify_code in UNKNOWN_ISSUER)
                reason = cause.verify_message.removesuffix(".")
                return f"The TLS certificate was refused: {reason}.{advice}"
            case ssl.SSLError(reason=str(reason)) if not isinstance(cause, ssl.SSLEOFError):
                return f"TLS failed: {reason.lower().replace('_', ' ')}."
            case OSError(errno=int(number)) if not isinstance(cause, ssl.SSLError):
                # asyncio puts "Connect call failed" in place of the system's own words.
                return f"No {stage}: {os.strerror(number)}."
    if stage == Stage.TLS:
        return "The receiver closed the connection during the TLS handshake."
    # Escape and shorten the error, which may quote the receiver's bytes.
    return f"No valid {stage}: {repr(str(error) or type(error).__name__)[:200]}"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and its causes. httpcore and anyio wrap the system's error in vaguer ones."""
    while error:
        yield error
        error = error.__cause__ or error.__context__
