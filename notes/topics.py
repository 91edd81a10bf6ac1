import hashlib
from unicodedata import normalize


def topic_key(topic: str) -> str:
    """Equal for topics that differ only in case, white space or Unicode form; empty for none."""
    # Case folding can undo the normal form, so normalize on both sides of it.
    words = normalize("NFKC", normalize("NFKC", topic).casefold()).split()
    return hashlib.blake2b(" ".join(words).encode(), digest_size=16).hexdigest() if words else ""
