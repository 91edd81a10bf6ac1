class ClientError(Exception):
    """Trying again will not help. The message names the cause."""


class NotVerified(ClientError):
    """An answer of /v1/resolve must not be trusted."""


class ResyncNeeded(ClientError):
    """Events were missed, and only the caller can rebuild what depended on them."""
