"""Follows a feed, or keeps a copy of it, without Django or the rest of the engine."""

from typing import Any

from changes.client.comparison import Difference, Report, compare
from changes.client.destinations import destination_of, name_of, open_destination
from changes.client.destinations.base import Checkpoint, Destination
from changes.client.errors import ClientError, Conflict, Refused, ResyncNeeded, Unavailable
from changes.client.follower import follow
from changes.client.mirror_loop import Mirror, Progress
from changes.client.pages import Expired, Page, Pages
from changes.client.records import Record
from changes.client.remote import check, mirror

__all__ = [
    "Checkpoint",
    "ClientError",
    "Conflict",
    "Destination",
    "Difference",
    "Expired",
    "Mirror",
    "Page",
    "Pages",
    "Progress",
    "Record",
    "Refused",
    "Report",
    "ResyncNeeded",
    "Unavailable",
    "check",
    "compare",
    "destination_of",
    "follow",
    "mirror",
    "name_of",
    "open_destination",
]


def __getattr__(name: str) -> Any:
    """`OpenSearch` is imported on first use, since its driver is optional."""
    if name != "OpenSearch":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from changes.client.destinations.opensearch import OpenSearch

    return OpenSearch
