"""The project under test. The soak copies this folder for each release."""

import json
import os
import time
from pathlib import Path

SOAK = json.loads(os.environ["SOAK"])
FOLDER = Path(SOAK["folder"])

SECRET_KEY = "soak"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "urls"
INSTALLED_APPS = ["shop", "chores", "changes", "changes.webhooks"]
DATABASES = {"default": SOAK["database"] | {"CONN_MAX_AGE": None}}
REST_FRAMEWORK = {"DEFAULT_AUTHENTICATION_CLASSES": [], "UNAUTHENTICATED_USER": None}
CHANGES_STATE_DIR = FOLDER / "state"
CHANGES_WEBHOOK_NETWORKS = ["127.0.0.1/32"]


def add_clock(record):
    """The clock that records are stamped with."""
    record.clock = time.monotonic()
    return True


LOGGING = {
    "version": 1,
    # A server sets Django up a second time.
    "disable_existing_loggers": False,
    "filters": {"clock": {"()": lambda: add_clock}},
    "formatters": {"plain": {"format": f"%(clock).3f {SOAK['edition']}/%(process)d %(message)s"}},
    "handlers": {
        "log": {"class": "logging.StreamHandler", "formatter": "plain", "filters": ["clock"]}
    },
    "root": {"handlers": ["log"], "level": "WARNING"},
}
