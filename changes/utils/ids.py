import hashlib

from typeid import TypeID


def new_id(prefix: str) -> str:
    # Given the prefix, TypeID would check it each time.
    return f"{prefix}_{TypeID().suffix}"


def digest(*parts: object, size: int = 8) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=size).hexdigest()
