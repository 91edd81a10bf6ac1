"""A follower's cursor, and a bounded memory of what it has handled."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from changes.client import exact_json
from changes.client.errors import ClientError
from changes.client.files import exclusive_lock, replace
from changes.client.records import Event

FORMAT = 1
MOST_SEEN = 10_000
# Smaller sequences come from a node that uses a counter, which repeats when the node is rebuilt.
CLOCK_SIZED = 10**15


@dataclass
class State:
    url: str
    path: Path | None
    # Empty until a first page has shown which format the feed has.
    cursor_param: str = ""
    # Empty for the start of the feed.
    cursor: str = ""
    # Digests of handled events, oldest first, each with its sequence if it had one.
    seen: dict[str, int] = field(default_factory=dict)
    # Events before the cursor that are still to be handled.
    unhandled: list[Event] = field(default_factory=list)
    saved_at: float = 0
    saved: str = ""

    def has_seen_up_to(self, event: Event) -> bool:
        """Whether `event` was handled under the same sequence, of a kind that is never reused."""
        sequence = event.get("sequence")
        from_a_clock = isinstance(sequence, int) and sequence > CLOCK_SIZED
        return from_a_clock and self.seen.get(digest_of(event)) == sequence

    def remember(self, digest: str, event: Event) -> None:
        self.seen.pop(digest, None)
        self.seen[digest] = event.get("sequence", 0)
        if len(self.seen) > MOST_SEEN:
            # Drop only every other old entry, so that `has_seen_up_to` reaches far back.
            entries, half = list(self.seen.items()), MOST_SEEN // 2
            self.seen = dict(entries[:half:2] + entries[half:])

    def save(self) -> None:
        if not self.path or not self.cursor_param:
            return
        if (text := self.text()) != self.saved:
            replace(self.path, text)
        self.saved, self.saved_at = text, time.monotonic()

    def text(self) -> str:
        fields = {name: getattr(self, name) for name in ("url", "cursor_param", "cursor", "seen")}
        fields |= {"owed": self.unhandled} if self.unhandled else {}
        return exact_json.dumps({"format": FORMAT, **fields}).decode()


@contextmanager
def opened(path: Path | None, url: str) -> Iterator[State]:
    if path is None:
        yield State(url, None)
        return
    with exclusive_lock(path, "follower"):
        yield _load(path, url) if path.exists() else State(url, path)


def _load(path: Path, url: str) -> State:
    try:
        stored = exact_json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        stored = None
    match stored:
        case {"format": int(format)} if format > FORMAT:
            raise ClientError(f"{path} was written by a later release.")
        case {"url": str(other)} if other != url:
            raise ClientError(f"{path} follows {other!r}, not {url!r}. Use another state file.")
        case {
            "format": 1,
            "url": str(),
            "cursor_param": "since" | "cursor" as param,
            "cursor": str(cursor),
            "seen": dict(seen),
        } if are_events(unhandled := stored.get("owed", [])):
            state = State(url, path, param, cursor, seen, unhandled)
            state.saved = state.text()
            return state
    raise ClientError(f"{path} is damaged. Put back a copy, or delete it to start again.")


def are_events(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(e, dict) and "id" in e for e in value)


def digest_of(event: Event) -> str:
    identity = json.dumps([event.get("type"), event["id"]])
    return hashlib.blake2b(identity.encode(), digest_size=10).hexdigest()
