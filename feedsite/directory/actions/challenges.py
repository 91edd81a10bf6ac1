"""Looks for a claim's TXT record."""

import dns.exception
import dns.name
import dns.nameserver
import dns.rdatatype
import dns.resolver
from django.conf import settings

from changes.errors import Refusal

TIMEOUT_SECONDS = 5.0
MAX_ALIASES = 8


class LookupFailed(Refusal):
    """DNS gave no answer, which says nothing about whether the record exists."""


def is_published(name: str, value: str) -> bool:
    try:
        return value.encode() in _texts(dns.name.from_text(name))
    except dns.resolver.NXDOMAIN:
        return False
    except dns.exception.DNSException as error:
        raise LookupFailed(f"The DNS lookup of {name} failed: {error}") from None


def _texts(name: dns.name.Name) -> list[bytes]:
    resolver = dns.resolver.Resolver(configure=not settings.DIRECTORY_RESOLVERS)
    if settings.DIRECTORY_RESOLVERS:
        servers = settings.DIRECTORY_RESOLVERS
        resolver.nameservers = [dns.nameserver.Do53Nameserver(*server) for server in servers]
    for _ in range(MAX_ALIASES):
        answer = resolver.resolve(name, "TXT", raise_on_no_answer=False, lifetime=TIMEOUT_SECONDS)
        if answer.rrset is None and answer.canonical_name == name and _is_referral(answer):
            raise LookupFailed(f"The DNS lookup of {name} failed: the resolver does not recurse.")
        if answer.rrset is not None or answer.canonical_name == name:
            return [b"".join(record.strings).strip() for record in answer.rrset or ()]
        # The server gave the alias without following it.
        name = answer.canonical_name
    raise dns.exception.DNSException("too many CNAME records in a row.")  # type: ignore[no-untyped-call]


def _is_referral(answer: dns.resolver.Answer) -> bool:
    """It names other servers to ask. A real "no such record" has the zone's SOA, or no NS."""
    kinds = {rrset.rdtype for rrset in answer.response.authority}
    return dns.rdatatype.NS in kinds and dns.rdatatype.SOA not in kinds
