"""Writes records as documents, in a few bulk requests at once."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any

import opensearchpy

from changes.client import exact_json
from changes.client.errors import Refused, Unavailable
from changes.client.records import Record

# The id of the checkpoint's document, and its one field.
STATE = "feedsite_mirror"
LONGEST_ID = 512
PARALLEL_BULKS, SMALLEST_BULK = 4, 500
ANSWERED = "items.*.status,items.*.result,items.*.error"

Result = dict[str, Any]


def by_id(records: Sequence[Record]) -> dict[str, Record]:
    documents, reasons = {}, {}
    for record in records:
        id = f"{record.type}:{record.id}" if record.type else record.id
        # Leave out an id that is too long, since it would fail the whole request.
        if len(id.encode()) <= LONGEST_ID and ":" not in record.type:
            documents[id] = record
        elif not record.is_deleted:
            reasons[record.key] = f"An _id has at most {LONGEST_ID} bytes, and a type no colon"
    if reasons:
        raise Refused(reasons)
    return documents


def write(
    client: opensearchpy.OpenSearch, alias: str, documents: dict[str, Record], version: int
) -> Iterator[Result]:
    """Gives a result for each document, in order."""
    pairs = list(documents.items())
    size = max(SMALLEST_BULK, math.ceil(len(pairs) / PARALLEL_BULKS))
    parts = [pairs[at : at + size] for at in range(0, len(pairs), size)]
    # Send in parallel, since a shard handles each request with one thread.
    with ThreadPoolExecutor(PARALLEL_BULKS) as pool:
        return chain.from_iterable(pool.map(partial(_send, client, alias, version), parts))


def _send(
    client: opensearchpy.OpenSearch, alias: str, version: int, part: list[tuple[str, Record]]
) -> list[Result]:
    target = b'{"_id":%%s,"version":%d,"version_type":"external"}' % version
    delete, index = b'{"delete":%s}\n' % target, b'{"index":%s}\n%%s\n' % target
    lines = [
        delete % exact_json.dumps(id)
        if it.is_deleted
        else index % (exact_json.dumps(id), exact_json.dumps(it.data))
        for id, it in part
    ]
    if all(it.is_deleted for _, it in part):
        # Add an update: require_alias ignores deletions, which would create an index of that name.
        lines.append(b'{"update":{"_id":"%s"}}\n{"doc":{}}\n' % STATE.encode())
    try:
        answer = client.bulk(
            index=alias,
            body=b"".join(lines),
            params={"require_alias": "true", "filter_path": ANSWERED},
        )
    except opensearchpy.TransportError as error:
        if error.status_code != 413:
            raise
        if not (half := len(part) // 2):
            return [{"status": 413, "error": {"reason": "It is larger than a request may be"}}]
        return [
            it for some in (part[:half], part[half:]) for it in _send(client, alias, version, some)
        ]
    if len(answer.get("items", ())) != len(lines):
        raise Unavailable("OpenSearch did not answer for every document.")
    return [result for item in answer["items"][: len(part)] for result in item.values()]
