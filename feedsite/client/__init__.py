"""A client for any node. It needs no Django settings and no database."""

from feedsite.client.assertions import Resolution, resolve
from feedsite.client.errors import ClientError, NotVerified, ResyncNeeded
from feedsite.client.following import follow
from feedsite.client.mirroring import mirror
from feedsite.client.syncing import sync_bundles

__all__ = [
    "ClientError",
    "NotVerified",
    "Resolution",
    "ResyncNeeded",
    "follow",
    "mirror",
    "resolve",
    "sync_bundles",
]
