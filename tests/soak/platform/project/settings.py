"""The project under test."""

import faulthandler
import json
import os
import signal

SOAK = json.loads(os.environ["SOAK"])

SECRET_KEY = "soak"
INSTALLED_APPS = ["shop", "changes"]
DATABASES = {"default": SOAK["database"]}
REST_FRAMEWORK = {"DEFAULT_AUTHENTICATION_CLASSES": [], "UNAUTHENTICATED_USER": None}
CHANGES_IDENTITY = "production"
CHANGES_MAX_CONNECTIONS = SOAK["connections"]
CHANGES_STATE_DIR, CHANGES_STATE_URL = SOAK.get("state_dir"), SOAK.get("state_url")
LOGGING = {
    "version": 1,
    "formatters": {"plain": {"format": "%(created).3f %(process)d %(message)s"}},
    "handlers": {"log": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["log"], "level": "WARNING"},
}

faulthandler.register(signal.SIGUSR1)
