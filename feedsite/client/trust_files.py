"""A folder of trust files, and what is known of the bindings behind them."""

import base64
import json
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from changes.client.errors import ClientError, NotVerified
from changes.client.files import replace
from feedsite.client.assertions import Resolution
from feedsite.trust import formats, placeholder
from feedsite.trust.formats import Document
from feedsite.trust.keys import checked_key
from feedsite.trust.serving import served_keys, why_withheld

logger = logging.getLogger(__name__)

FORMAT = 1
STATE = ".sync-bundles.json"
FILES = {".json": formats.canonical, ".pem": formats.as_pem, ".jwks.json": formats.as_jwks}
SEQUENCE = "spiffe_sequence"
# An owner's sequence counts only up to here, which leaves room for a suspension to pass it.
HIGHEST_OWNERS_SEQUENCE = 2**62
HIGHEST_SEQUENCE = 2**64 - 1


class TrustFolder:
    def __init__(self, path: Path, url: str) -> None:
        self.path, self.url = path, url
        self.cursor = self.epoch = ""
        # By name and binding, the highest version that an event or assertion of this epoch had.
        self.versions: dict[str, dict[str, int]] = {}
        self.placeholder: Document = {}
        self.saved = ""
        if (path / STATE).exists():
            self._load(path / STATE)
        self.placeholder = self.placeholder or placeholder.generate()

    def _load(self, file: Path) -> None:
        stored: Any = None
        with suppress(ValueError, RecursionError):
            stored = json.loads(file.read_bytes())
        match stored:
            case {"format": int(format)} if format > FORMAT:
                raise ClientError(f"{file} was written by a later release.")
            case {"url": str(other)} if other != self.url:
                raise ClientError(f"{self.path} follows {other!r}. Use another folder.")
            case {"cursor": str(cursor), "epoch": str(epoch), "versions": dict(versions)} if all(
                isinstance(it, dict) and all(type(n) is int for n in it.values())
                for it in versions.values()
            ):
                self.cursor, self.epoch, self.versions = cursor, epoch, versions
            case _:
                raise _damaged(file)
        if "placeholder" in stored:
            try:
                self.placeholder = checked_key(stored["placeholder"])
            except ValueError:
                raise _damaged(file) from None

    def save(self) -> None:
        names = ("url", "cursor", "epoch", "versions", "placeholder")
        fields = {name: getattr(self, name) for name in names}
        if (text := json.dumps({"format": FORMAT, **fields})) != self.saved:
            replace(self.path / STATE, text)
            self.saved = text

    def enter_epoch_of(self, cursor: str) -> None:
        """Versions may go back with a restore, so those of another epoch say nothing."""
        epoch = ""
        with suppress(ValueError):
            spelt = re.match(rb"e([0-9a-f]{16})\.s", base64.urlsafe_b64decode(cursor + "=="))
            epoch = spelt[1].decode() if spelt else ""
        if epoch != self.epoch or not epoch:
            self.epoch, self.versions = epoch, {}

    def expect(self, name: str, binding: object, version: object) -> None:
        if isinstance(binding, str) and isinstance(version, int):
            known = self.versions.setdefault(name, {})
            known[binding] = max(version, known.get(binding, 0))

    def take(self, name: str, answer: Resolution | None) -> bool:
        """Write the name's files, and return whether any changed. Refuses a stale answer."""
        known, claims = self.versions.get(name, {}), answer.claims if answer else {}
        binding, version = claims.get("binding_id"), claims.get("binding_version", 0)
        if known and not answer:
            raise NotVerified("The answer is stale: it knows of no binding, but there is one.")
        if answer and self.epoch and claims.get("epoch") != self.epoch:
            raise NotVerified("The answer is from another epoch than the feed.")
        try:
            if version < (wanted := known.get(str(binding), 0)):
                raise NotVerified(f"The answer is stale: it has version {version}, not {wanted}.")
            signed = json.loads(answer.bundle) if answer and answer.bundle else {"keys": []}
            bundle = signed | {"keys": served_keys(signed["keys"], lambda: self.placeholder)}
            bundle = _numbered(bundle, after=_written(self.path / f"{name}.json"))
            texts = {self.path / (name + end): render(bundle) for end, render in FILES.items()}
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise NotVerified("The answer is signed, but holds no SPIFFE bundle.") from None
        self.expect(name, binding, version)
        self.save()
        changed = [
            f for f, text in texts.items() if not f.exists() or f.read_bytes() != text.encode()
        ]
        for file in changed:
            # They hold public keys, and a proxy reads them as another user.
            replace(file, texts[file], mode=0o644)
        if changed:
            for problem in filter(None, map(why_withheld, signed["keys"])):
                logger.warning("A key of %s is left out: %s", name, problem)
        return bool(changed)


def _damaged(file: Path) -> ClientError:
    return ClientError(f"{file} is damaged. Delete it to start again.")


def _written(file: Path) -> Document:
    """The bundle in the file, if it has one with a sequence."""
    with suppress(FileNotFoundError, ValueError, RecursionError):
        match json.loads(file.read_bytes()):
            case {"spiffe_sequence": int()} as bundle:
                return dict(bundle)
    return {}


def _numbered(bundle: Document, after: Document) -> Document:
    """With the owner's sequence, raised where a change would not otherwise count as newer."""
    if SEQUENCE not in bundle | after:
        return bundle
    last = after.get(SEQUENCE, -1)
    has_changed = bundle | {SEQUENCE: last} != after
    owners = min(bundle.get(SEQUENCE, 0), HIGHEST_OWNERS_SEQUENCE)
    return bundle | {SEQUENCE: min(max(owners, last + has_changed), HIGHEST_SEQUENCE)}
