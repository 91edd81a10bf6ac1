from collections.abc import Mapping


class ClientError(Exception):
    """The message names the cause. Trying again will not help, unless a subclass says so."""


class NotVerified(ClientError):
    """A signed answer failed verification, and must not be trusted."""


class ResyncNeeded(ClientError):
    """Events were missed, and only the caller can rebuild what depended on them."""


class Unavailable(ClientError):
    """The destination is down, slow or full. Trying again may help."""


class Conflict(ClientError):
    """The destination has changed since its checkpoint was loaded, so load it again."""


class Refused(ClientError):
    """The destination will not take some records. `reasons` says why, by type and id."""

    def __init__(self, reasons: Mapping[tuple[str, str], str]) -> None:
        self.reasons = dict(reasons)
        named = [f"{':'.join(key)!r}: {why[:300]!r}" for key, why in list(reasons.items())[:10]]
        rest = f"; and {len(reasons) - len(named)} more" if len(reasons) > len(named) else ""
        super().__init__(f"The destination refused {'; '.join(named)}{rest}.")
