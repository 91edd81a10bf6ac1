"""A client for any node. It needs no Django settings and no database."""

from changes.client.errors import ClientError, NotVerified, ResyncNeeded
from changes.client.follower import follow
from feedsite.client.assertions import Resolution, resolve
from feedsite.client.board import check, mirror
from feedsite.client.syncing import sync_bundles

__all__ = [
    "ClientError",
    "NotVerified",
    "Resolution",
    "ResyncNeeded",
    "check",
    "follow",
    "mirror",
    "resolve",
    "sync_bundles",
]
