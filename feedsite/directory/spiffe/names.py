"""Trust domain names, as the SPIFFE ID standard defines them."""

import re

from publicsuffixlist import PublicSuffixList

from changes.errors import Refusal
from feedsite.assertion_format import plain_name

MAX_LENGTH = 255


def normalize(text: str) -> str:
    name = plain_name(text)
    if not text.isascii():
        problem = "write an international name in its xn-- form"
    elif len(name) > MAX_LENGTH:
        problem = f"it is over {MAX_LENGTH} characters long"
    elif stray := re.search(r"[^a-z0-9._-]", name):
        problem = f"{stray[0]!r} is not a letter, digit, dot, dash or underscore"
    elif "" in name.split("."):
        problem = "it has an empty label"
    else:
        return name
    raise Refusal(f"{text[:80]!r} is not a domain name: {problem}.", code="invalid_parameter")


def domain(text: str) -> str:
    """A name that DNS could hold, as a claim or a delegation needs."""
    labels = (name := normalize(text)).split(".")
    if re.fullmatch(r"\d+|0x[\da-f]*", labels[-1]):
        problem = "it ends in a number, as an IP address does"
    elif max(map(len, labels)) > 63 or len(name) > 253:
        problem = "DNS allows 63 characters in a label, and 253 in all"
    elif any(label != label.strip("-") for label in labels):
        problem = "a label begins or ends with a dash"
    else:
        return name
    raise Refusal(f"{text[:80]!r} is not a domain name: {problem}.", code="invalid_parameter")


def is_public_suffix(name: str) -> bool:
    return bool(PublicSuffixList().is_public(name))


def ancestry(name: str) -> list[str]:
    """The name and each one above it, most specific first."""
    labels = name.split(".")
    return [".".join(labels[start:]) for start in range(len(labels))]
