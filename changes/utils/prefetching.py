from collections.abc import Sequence
from typing import Any

from django.db.models import Model, prefetch_related_objects


def prefetch(records: Sequence[Model], lookups: Sequence[Any]) -> None:
    prefetch_related_objects(records, *lookups)
