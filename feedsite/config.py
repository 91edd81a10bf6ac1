"""Reads environment variables. A bad value stops start-up with the variable's name."""

import ipaddress
import os
import re
import secrets
from collections.abc import Callable
from datetime import timedelta
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import dj_database_url
from django.core.exceptions import ImproperlyConfigured
from filelock import FileLock

T = TypeVar("T")

POSTGRESQL_OPTIONS = {
    "connect_timeout": 3,
    # Of several hosts in the URL, or behind one name, only the primary will do.
    "target_session_attrs": "read-write",
    # A server that has vanished is given up after about 10 s, also by commands.
    "keepalives_idle": 4,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
}

_names: set[str] = set()


def read(name: str, parse: Callable[[str], T], default: str = "") -> T:
    _names.add(name)
    # The value stays out of the message, since it may hold a password.
    try:
        return parse(os.environ.get(name, "").strip() or default)
    except (ValueError, OSError) as error:
        raise ImproperlyConfigured(f"{name} is not valid: {error}") from None


def refuse_misspellings() -> None:
    """Only near misses, since Kubernetes sets FEEDSITE_PORT and the like for a service so named."""
    known = [name.removeprefix("FEEDSITE_") for name in _names]
    for name in os.environ.keys() - _names:
        prefix, _, rest = name.upper().partition("_")
        if prefix == "FEEDSITE" and (near := get_close_matches(rest, known, 1, cutoff=0.85)):
            meant = near[0] if near[0] in _names else f"FEEDSITE_{near[0]}"
            raise ImproperlyConfigured(f"{name} is not a setting. Did you mean {meant}?")


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"use {' or '.join(choices)}.")
        return text.lower()

    return parse


def count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise ValueError("use a whole number above 0.")
    return int(text)


def rate(text: str) -> str:
    if not re.fullmatch(r"[1-9][0-9]*/[smhd]", text):
        raise ValueError("use a count and s, m, h or d, such as 60/m.")
    return text


def days(text: str) -> timedelta:
    if not re.fullmatch(r"\d*\.?\d+(e-?\d+)?", text) or not 1e-9 < float(text) <= 36500:
        raise ValueError("use a number of days above 0, at most 36500.")
    return timedelta(days=float(text))


def networks(text: str) -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
    return [ipaddress.ip_network(part.strip()) for part in text.split(",") if part.strip()]


def resolvers(text: str) -> list[tuple[str, int]]:
    servers = []
    for part in filter(None, map(str.strip, text.split(","))):
        bare_ipv6 = part.count(":") > 1 and "[" not in part
        server = urlsplit(f"//[{part}]" if bare_ipv6 else f"//{part}")
        servers.append((str(ipaddress.ip_address(server.hostname or "")), server.port or 53))
    return servers


def base_url(text: str) -> str:
    if not text:
        return ""
    url = urlsplit(text)
    plain = re.fullmatch(r"https?://[\w.:\[\]-]+(/\w[\w.~-]*)*/?", text, re.ASCII | re.IGNORECASE)
    if not plain or not url.hostname or url.port == 0:
        raise ValueError("use an http(s) URL with no query, such as https://example.org/feeds.")
    return f"{url.scheme}://{url.netloc.lower()}{url.path.rstrip('/')}"


def redis_url(text: str) -> str:
    if not text:
        return ""
    # Imported here, since it adds megabytes to nodes that do without it.
    from redis import ConnectionPool, RedisError

    shape = r"unix://[^#]+|rediss?://([^/#?]*@)?([\w.-]+|\[[\w:]+\])(:\d{1,5})?(/\d*)?(\?[^#]*)?"
    if not re.fullmatch(shape, text):
        raise ValueError("use a URL such as redis://localhost:6379/0, with # as %23 in a password.")
    try:
        ConnectionPool.from_url(text).make_connection()
    except (TypeError, RedisError):
        raise ValueError("it has an option that Redis lacks. For TLS, use rediss://.") from None
    return text


def caches(folder: Path, redis_url: str) -> dict[str, dict[str, Any]]:
    """Rate limits are counted in Redis, else in a file on this host, else in this process."""
    ours = "feedsite.web.caches"
    stores: dict[str, dict[str, Any]] = {
        "Redis": {"BACKEND": f"{ours}.redis.RedisCache", "LOCATION": redis_url},
        "limits.sqlite3": {
            "BACKEND": f"{ours}.sqlite.SQLiteCache",
            "LOCATION": folder / "limits.sqlite3",
        },
        "default": {
            "BACKEND": "django.core.cache.backends.locmem.LocMemCache",
            "OPTIONS": {"MAX_ENTRIES": 100_000},
        },
    }
    if not redis_url:
        del stores["Redis"]
    limits = {"BACKEND": f"{ours}.fallback.FallbackCache", "LOCATION": list(stores)}
    return stores | {"limits": limits}


def private_folder(text: str) -> Path:
    folder = Path(text).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is not a folder.")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A folder that holds other things is not ours to close; our files in it are private anyway.
    if not any(folder.iterdir()):
        folder.chmod(0o700)
    if not os.access(folder, os.W_OK):
        raise ValueError(f"{folder} is not writable.")
    return folder


def private_file(path: Path) -> Path:
    if not path.exists():
        path.touch(mode=0o600)
    return path


def generated_secret(folder: Path) -> str:
    with FileLock(folder / "secret_key.lock", mode=0o600):
        path = private_file(folder / "secret_key")
        if not (secret := path.read_text().strip()):
            path.write_text(secret := secrets.token_urlsafe(50))
        return secret


def database(text: str, folder: Path) -> dict[str, Any]:
    if not text:
        found: dict[str, Any] = {"NAME": folder / "feedsite.sqlite3"}
    elif text.startswith(("postgres://", "postgresql://", "sqlite:///")):
        found = dict(dj_database_url.parse(text))
    else:
        raise ValueError("use postgresql://USER:PASSWORD@HOST/NAME or sqlite:////PATH.")
    if not found["NAME"] or found["NAME"] == ":memory:":
        raise ValueError("it names no database.")

    if text.startswith("postgres"):
        found["ENGINE"] = "feedsite.ops.database.postgresql"
        options: dict[str, Any] = POSTGRESQL_OPTIONS | found.get("OPTIONS", {})
    else:
        found = {
            "ENGINE": "feedsite.ops.database.sqlite3",
            "NAME": private_file(Path(found["NAME"])),
        }
        options = {
            "transaction_mode": "IMMEDIATE",
            "timeout": 30,
            "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL;"
            " PRAGMA secure_delete=ON",
        }
    return {**found, "OPTIONS": options, "CONN_MAX_AGE": None}
