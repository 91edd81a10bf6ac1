"""Turns OpenSearch's errors into the client's, by whether trying again may help."""

from typing import Any

import opensearchpy

from changes.client.errors import ClientError, Conflict, Unavailable

OUTAGES = ("cluster_block_exception", "index_closed_exception", "index_create_block_exception")


def of_exception(name: str, error: opensearchpy.OpenSearchException) -> ClientError:
    if isinstance(error, opensearchpy.ConnectionError):
        return Unavailable(f"Cannot reach {name}: {error.error}")
    if not isinstance(error, opensearchpy.TransportError):
        return Unavailable(f"{name} gave an incomplete answer: {str(error)[:300]!r}")
    cause = error.info.get("error") if isinstance(error.info, dict) else None
    cause = cause if isinstance(cause, dict) else {"reason": str(error.error)}
    return of_answer(name, int(error.status_code), cause)


def of_answer(name: str, status: int, cause: dict[str, Any]) -> ClientError:
    kind, text = cause.get("type", ""), f"{name} answered {status}: {reason(cause)[:300]!r}"
    if status == 409 or kind in ("index_not_found_exception", "aliases_not_found_exception"):
        return Conflict(text)
    # A full disk blocks writes.
    if status in (408, 429) or status >= 500 or kind in OUTAGES:
        return Unavailable(text)
    return ClientError(text)


def is_of_document(status: int, cause: dict[str, Any]) -> bool:
    """Whether a bulk item's error is due to its document. A pipeline's `fail` answers 500."""
    kind = cause.get("type")
    return kind not in OUTAGES and (status in (400, 409, 413) or kind == "fail_processor_exception")


def reason(cause: dict[str, Any]) -> str:
    """An error's reason, without the record's data that a mapping error quotes."""
    return str(cause.get("reason") or cause.get("type")).partition(" Preview of field's value")[0]
