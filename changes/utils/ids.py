import hashlib

from typeid import TypeID


def new_id(prefix: str) -> str:
    return str(TypeID(prefix))


def digest(*parts: object, size: int = 8) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=size).hexdigest()
