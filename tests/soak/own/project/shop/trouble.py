"""Makes the feeds' functions fail or stall, as the soak's file of spells says."""

import json
import random
import time

from django.conf import settings
from django.db import connection


class Trouble(Exception):
    pass


def meet(record):
    for spell in json.loads((settings.FOLDER / "spells").read_text()):
        if (
            time.monotonic() < spell["until"]
            and record._meta.model_name in spell["models"]
            and record.pk % spell["one_in"] == spell["rest"]
            and random.random() < spell["chance"]
        ):
            KINDS[spell["kind"]](spell["seconds"])


def fail(seconds):
    raise Trouble


def bad_query(seconds):
    with connection.cursor() as cursor:
        cursor.execute("SELECT * FROM no_such_table")


def stall(seconds):
    if connection.vendor == "postgresql" and random.random() < 0.5:
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_sleep(%s)", [seconds])
    else:
        time.sleep(seconds)


KINDS = {"fail": fail, "bad_query": bad_query, "stall": stall}
