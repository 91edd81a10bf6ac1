"""Finds the client behind trusted proxies."""

import logging
from functools import cache, lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any

from django.conf import settings

logger = logging.getLogger(__name__)

SCHEME, _ = settings.SECURE_PROXY_SSL_HEADER


def apply(meta: dict[str, Any]) -> None:
    hops, proto = meta.get("HTTP_X_FORWARDED_FOR", ""), meta.get("HTTP_X_FORWARDED_PROTO", "")
    meta["REMOTE_ADDR"], meta[SCHEME] = client_of(meta.get("REMOTE_ADDR", ""), hops, proto)


def client_of(peer: str, hops: str, proto: str) -> tuple[str, str]:
    """Its address and scheme, believing only what trusted proxies added."""
    client = _parse(peer)
    scheme = "https" if settings.SECURE_SSL_REDIRECT else "http"
    if (hops or proto) and not _trusted(client):
        _warn_once()
    elif hops or proto:
        scheme = proto.rpartition(",")[2].strip().lower() or scheme
        # From the right: whatever stands left of the first stranger is that stranger's word.
        for text in reversed(hops.split(",")):
            if not _trusted(client) or (hop := _parse(text.strip()[:64])) is None:
                break
            client = hop
    return str(client or "-"), scheme


def bucket(address: str) -> str:
    """Who a per-address limit counts. One IPv6 customer usually holds a whole /64."""
    return str(ip_network((address, 64), strict=False)) if ":" in address else address


@lru_cache(maxsize=1024)
def _parse(text: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _trusted(address: IPv4Address | IPv6Address | None) -> bool:
    return address is not None and any(address in network for network in settings.TRUSTED_PROXIES)


@cache
def _warn_once() -> None:
    logger.warning("Ignoring X-Forwarded-* headers from outside FEEDSITE_TRUSTED_PROXIES.")
