from collections.abc import Iterable
from typing import Any

import orjson
from django.db import models


class Among(models.Lookup):
    """`__in` for many strings, which Django and the driver would otherwise prepare one by one."""

    prepare_rhs = False

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        column, params = self.process_lhs(compiler, connection)
        among = "IN (SELECT value FROM json_each(%s))"
        if connection.vendor == "postgresql":
            among = "= ANY (ARRAY (SELECT json_array_elements_text(%s)))"
        return f"{column} {among}", [*params, orjson.dumps(self.rhs).decode()]


def among(field: str, values: Iterable[str]) -> Among:
    return Among(models.F(field), list(values))
