"""Where a webhook may lead: over https to a public address, or to a network that is allowed."""

import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from urllib.parse import SplitResult, quote, unquote_to_bytes, urlsplit

from django.core.exceptions import ImproperlyConfigured

from changes.conf import conf
from changes.errors import Refusal

MAX_LENGTH = 2000
NAT64, UNICAST = ip_network("64:ff9b::/96"), ip_network("2000::/3")
# Tunnels, which lead on to any address, and blocks that some versions of Python take for global.
NOT_PUBLIC = [
    ip_network(block)
    for block in ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20")
]

Address = IPv4Address | IPv6Address


def is_public(address: Address) -> bool:
    if address in NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    is_unicast = address in UNICAST if address.version == 6 else not address.is_multicast
    return is_unicast and address.is_global and not any(address in block for block in NOT_PUBLIC)


def allowed_networks() -> list[IPv4Network | IPv6Network]:
    try:
        return [ip_network(network) for network in conf.WEBHOOK_NETWORKS]
    except (ValueError, TypeError) as error:
        message = f"CHANGES_WEBHOOK_NETWORKS must be a list of networks: {error}"
        raise ImproperlyConfigured(message) from None


def permitted(scheme: str, host: str, addresses: Iterable[str]) -> list[str]:
    """The host's addresses that may be connected to. Raises a Refusal if there are none."""
    networks = allowed_networks()
    found = [ip_address(text) for text in dict.fromkeys(addresses)]
    found = [getattr(address, "ipv4_mapped", None) or address for address in found]
    if good := [
        str(address)
        for address in found
        if (scheme == "https" and is_public(address)) or any(address in it for it in networks)
    ]:
        return good
    allow = "FEEDSITE_WEBHOOK_NETWORKS can allow it (in your own project, CHANGES_…)."
    if found and not any(map(is_public, found)):
        leads = "" if str(found[0]) == host else f" leads to {found[0]}, which"
        raise Refusal(f"The host {host}{leads} is not a public address. {allow}")
    raise Refusal("A webhook's URL must be https, unless it leads to an allowed network.")


def parse(url: str) -> SplitResult:
    if len(url) > MAX_LENGTH:
        raise Refusal(f"The URL is over {MAX_LENGTH} characters long.")
    if not re.fullmatch(r"[!-\[\]-~]*", url):
        raise Refusal(
            "The URL has a space, a backslash or a character that is not ASCII. Percent-encode it, "
            "or write the host in its xn-- form."
        )
    with suppress(ValueError):
        parts = urlsplit(url)
        if "@" in parts.netloc:
            raise Refusal("The URL must not hold a login. Receivers check the signature instead.")
        if "#" in url:
            raise Refusal("The URL must not have a fragment. Write # as %23.")
        is_host = re.fullmatch(
            r"(\[[\da-fA-F:.]+\]|([\w-]{1,63}\.)*[\w-]{1,63}\.?)(:\d+)?", parts.netloc
        )
        if parts.scheme in ("http", "https") and is_host and parts.port != 0:
            return parts
    raise Refusal("The URL is malformed. It should look like https://example.org/hook.")


def normalized(url: str) -> tuple[object, ...]:
    """A URL's parts for comparison, ignoring host case, a default port and needless escapes."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    with suppress(ValueError):
        host = str(ip_address(host))
    port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    target = re.sub("%[0-9a-fA-F]{2}", _normalized_escape, f"{parts.path or '/'}?{parts.query}")
    return parts.scheme, host.removesuffix("."), port, target


def _normalized_escape(escape: re.Match[str]) -> str:
    return quote(unquote_to_bytes(escape[0]), safe="")


def check(url: str) -> None:
    """Refuse a forbidden URL early, for a clear error. Each connection checks it again."""
    parts = parse(url)
    host = parts.hostname or ""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        # Accept an https host that does not resolve, since it may get its address later.
        if parts.scheme == "https":
            return
        found = []
    permitted(parts.scheme, host, [str(address[0]) for *_, address in found])
