"""Checks a SPIFFE bundle and gives its canonical text."""

import json
from dataclasses import dataclass
from typing import Any

from changes.errors import Refusal
from feedsite.assertion_format import bundle_hash
from feedsite.trust.formats import canonical, tidy
from feedsite.trust.keys import checked_key, is_private
from notes.utils.strict_json import parse_json

MAX_BYTES = 1024 * 1024
COUNTERS = {"spiffe_sequence": 2**64, "spiffe_refresh_hint": 2**63}


@dataclass(frozen=True)
class Bundle:
    text: str
    sha256: str
    sequence: int | None


def parse(data: bytes) -> Bundle:
    try:
        document = _check(data)
    except ValueError as error:
        raise Refusal(
            f"The bundle is refused: {error}", code="invalid_bundle", status=422
        ) from None
    text = canonical(document)
    return Bundle(text, bundle_hash(text), document.get("spiffe_sequence"))


def difference(old: str, new: str) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The keys that go, and those that come, between two canonical texts."""
    before, after = (
        {canonical(key): key for key in map(tidy, json.loads(text)["keys"])} for text in (old, new)
    )
    return (
        [key for text, key in before.items() if text not in after],
        [key for text, key in after.items() if text not in before],
    )


def _check(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise ValueError("it is over 1 MiB.")
    if not data.strip():
        raise ValueError("it is empty.")
    if b"-----BEGIN" in data[:100]:
        raise ValueError("it is PEM. Print it with: spire-server bundle show -format spiffe")
    try:
        given = parse_json(data)
    except ValueError as error:
        raise ValueError(f"it is not JSON: {error}") from None
    if not isinstance(given, dict) or not isinstance(given.get("keys"), list):
        raise ValueError('it has no "keys" array.')
    if is_private({name: value for name, value in given.items() if name != "keys"}):
        raise ValueError("it holds private key material beside its keys.")

    document: dict[str, Any] = {"keys": _keys(given["keys"])}
    for name, bound in COUNTERS.items():
        if (value := given.get(name)) is not None:
            if type(value) is not int or not 0 <= value < bound:
                raise ValueError(f"{name} must be a whole number from 0 to {bound - 1}.")
            document[name] = value
    return document


def _keys(entries: list[Any]) -> list[dict[str, Any]]:
    keys: dict[str, dict[str, Any]] = {}
    named: dict[tuple[str, str], str] = {}
    for index, entry in enumerate(entries):
        try:
            key = checked_key(entry)
            text = canonical(key)
            # Verifiers keep the last of two such keys, and the canonical text has no last.
            if (
                key["use"] != "x509-svid"
                and named.setdefault((key["use"], key["kid"]), text) != text
            ):
                raise ValueError("another key has the same kid.")
        except ValueError as error:
            kid = entry.get("kid") if isinstance(entry, dict) else None
            which = f" (kid {kid[:60]!r})" if isinstance(kid, str) else ""
            raise ValueError(f"keys[{index}]{which}: {error}") from None
        keys[text] = key
    return [keys[text] for text in sorted(keys)]
