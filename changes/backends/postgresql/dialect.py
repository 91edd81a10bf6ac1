from collections.abc import Iterable, Iterator

import orjson
from django.core.checks import CheckMessage

CLOCK = "CAST(date_part('epoch', statement_timestamp()) * 1000000 AS bigint)"
XACT = "pg_current_xact_id()::text::bigint"
BYTES_OF = "octet_length({})"
TEXTS = "json_array_elements_text(%s)"
AMONG = f"= ANY (ARRAY (SELECT {TEXTS}))"
LOCK_ROW = "FOR NO KEY UPDATE"


def as_json(values: Iterable[str]) -> str:
    return orjson.dumps(list(values)).decode()


def column_name(name: str) -> str:
    return name.encode()[:63].decode(errors="ignore")


def check() -> Iterator[CheckMessage]:
    return iter(())
