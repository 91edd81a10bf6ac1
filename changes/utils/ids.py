import hashlib

from typeid import TypeID


def new_id(prefix: str) -> str:
    # Add the prefix here, since TypeID would validate it on every call.
    return f"{prefix}_{TypeID().suffix}"


def digest(*parts: object, size: int = 8) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=size).hexdigest()
